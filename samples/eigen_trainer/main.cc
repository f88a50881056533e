// Fits a linear model with Eigen, writes the run half way, reads it back, and prints the losses that follow.
#include <onnx_resume.h>

#include <Eigen/Core>
#include <array>
#include <cstdlib>
#include <fstream>
#include <iostream>

namespace {

constexpr int kInputs = 4, kOutputs = 2, kBatch = 8, kSteps = 20;
constexpr float kRate = 0.1F, kBeta = 0.9F, kNu = 0.7F;
using Weights = Eigen::Matrix<float, kInputs, kOutputs, Eigen::RowMajor>;
using Rows = Eigen::Matrix<float, kBatch, kInputs + kOutputs, Eigen::RowMajor>;

struct State {
  Weights weights = Weights::Zero();
  Weights average = Weights::Zero();
};

float Step(State& state, std::istream& data) {
  Rows rows;
  for (float& value : rows.reshaped<Eigen::RowMajor>()) data >> value;
  const auto x = rows.leftCols<kInputs>();
  const auto error = (x.lazyProduct(state.weights) - rows.rightCols<kOutputs>()).eval();
  const Weights gradient = x.transpose().lazyProduct(error) * (2.0F / (kBatch * kOutputs));
  state.average = kBeta * state.average + (1 - kBeta) * gradient;
  state.weights -= kRate * ((1 - kNu) * gradient + kNu * state.average);
  return error.array().square().mean();
}

void Check(OnnxResumeStatus status) {
  if (status == ONNX_RESUME_OK) return;
  std::cerr << onnx_resume_last_error() << '\n';
  std::exit(1);
}

DLTensor View(Weights& matrix) {
  static std::array<int64_t, 2> shape = {kInputs, kOutputs};
  return {.data = matrix.data(), .device = {kDLCPU, 0}, .ndim = 2, .dtype = {kDLFloat, 32, 1}, .shape = shape.data()};
}

void Save(State& state, const char* graph, const char* path) {
  const char* const name = "weights";
  const DLTensor weights = View(state.weights), average = View(state.average);
  OnnxResumeBuilder* builder = nullptr;
  OnnxResumeRun* run = nullptr;
  Check(onnx_resume_builder_create(&builder));
  Check(onnx_resume_builder_add_parameter(builder, name, &weights));
  Check(onnx_resume_builder_add_group(builder, "qhm:lr=0.1,beta=0.9,nu=0.7", &name, 1));
  Check(onnx_resume_builder_add_slot(builder, name, "average", &average));
  Check(onnx_resume_builder_set_step(builder, kSteps / 2));
  Check(onnx_resume_builder_set_graph(builder, graph, "mse"));
  Check(onnx_resume_builder_finish(builder, &run));
  Check(onnx_resume_run_save(run, path));
  onnx_resume_run_free(run);
  onnx_resume_builder_free(builder);
}

State Load(const char* path) {
  State state;
  DLTensor weights = View(state.weights), average = View(state.average);
  OnnxResumeRun* run = nullptr;
  Check(onnx_resume_run_load(path, &run));
  Check(onnx_resume_run_read(run, "weights", &weights));
  Check(onnx_resume_run_read(run, "weights/average", &average));
  onnx_resume_run_free(run);
  return state;
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: eigen_trainer DATA.txt MODEL.onnx RUN.onnx\n";
    return 2;
  }
  Check(onnx_resume_plugin_init());
  std::ifstream data(argv[1]);
  State state;
  for (int step = 0; step < kSteps / 2; ++step) Step(state, data);
  Save(state, argv[2], argv[3]);

  State restored = Load(argv[3]);
  for (int step = kSteps / 2; step < kSteps; ++step) std::cout << Step(restored, data) << '\n';
  return data ? 0 : 1;
}
