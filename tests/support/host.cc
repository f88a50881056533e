// host RUN OUTPUT: a C host at its worst. While a thread steps, it forks and then exits, and it saves in atexit.
#include <onnx_resume.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>

namespace {

OnnxResumeTrainer* trainer = nullptr;
const char* output = nullptr;
std::atomic<int> steps = 0;

void Require(OnnxResumeStatus status) {
  if (status == ONNX_RESUME_OK) return;
  std::fprintf(stderr, "%s\n", onnx_resume_last_error());
  _exit(1);
}

OnnxResumeStatus Step() {
  constexpr int64_t kWidth = 64;
  static std::array<float, kWidth * kWidth> values = {1};
  static std::array<int64_t, 2> shape = {kWidth, kWidth};
  const DLTensor tensor = {values.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), nullptr, 0};
  const std::array<OnnxResumeTensor, 2> batch = {{{"x", tensor}, {"y", tensor}}};
  return onnx_resume_trainer_step(trainer, batch.data(), batch.size(), nullptr);
}

void Save() {
  OnnxResumeRun* run = nullptr;
  Require(onnx_resume_trainer_snapshot(trainer, &run));
  Require(onnx_resume_run_save(run, output));
  onnx_resume_run_free(run);
  onnx_resume_trainer_free(trainer);
}

}  // namespace

int main(int /*count*/, char** arguments) {
  output = arguments[2];
  std::atexit(Save);
  OnnxResumeRun* run = nullptr;
  Require(onnx_resume_run_load(arguments[1], &run));
  Require(onnx_resume_trainer_create(run, 2, 1, &trainer));
  std::thread([] {
    while (Step() == ONNX_RESUME_OK) ++steps;
  }).detach();
  while (steps < 5) std::this_thread::yield();

  const pid_t child = fork();
  if (child == 0) {
    Require(Step());
    onnx_resume_trainer_free(trainer);
    _exit(0);
  }
  int status = 1;
  waitpid(child, &status, 0);
  return status == 0 ? 0 : 1;
}
