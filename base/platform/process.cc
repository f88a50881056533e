#include "base/platform/process.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <ctime>
#include <mutex>
#include <thread>
#include <vector>

#include "base/platform/system.h"

namespace onnx_resume::platform {
namespace {

[[maybe_unused]] const std::thread::id loading_thread = std::this_thread::get_id();

std::atomic<int> stop_signal = 0;
std::atomic<double> stop_time = 0;
std::atomic<void (*)()> interrupt_work = nullptr;
std::atomic<bool> interrupts_on_ctrl_c = false;
struct sigaction programs_handler{};

double Seconds() {
  timespec now{};
  clock_gettime(CLOCK_MONOTONIC, &now);
  return static_cast<double>(now.tv_sec) + 1e-9 * static_cast<double>(now.tv_nsec);
}

void InterruptWork() {
  if (const auto interrupt = interrupt_work.load()) interrupt();
}

// `timeout` and schedulers signal the process and then its group, so only a later Ctrl-C is a second one.
void RequestStop(int signal) {
  constexpr double kSameRequestSeconds = 1;
  if (double never = 0; stop_time.compare_exchange_strong(never, Seconds())) {
    stop_signal = signal;
    InterruptWork();
  } else if (signal == SIGINT && Seconds() - stop_time > kSameRequestSeconds) {
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }
}

void InterruptAndPassOn(int signal, siginfo_t* details, void* context) {
  programs_handler.sa_flags& SA_SIGINFO ? programs_handler.sa_sigaction(signal, details, context)
                                        : programs_handler.sa_handler(signal);
  InterruptWork();
}

}  // namespace

int CoreCount() { return static_cast<int>(std::max(std::thread::hardware_concurrency(), 1U)); }

int UsableThreads(int wanted) {
  // The C library reserves this much for the heap of each thread that allocates. These must not, or it would keep it.
  constexpr size_t kHeapBytes = size_t{64} << 20;
  const auto wait = [](void* mutex) -> void* {
    const std::scoped_lock waiting(*static_cast<std::mutex*>(mutex));
    return nullptr;
  };
  const size_t tried = 2 * static_cast<size_t>(wanted - 1);
  std::vector<std::pair<pthread_t, void*>> started;
  started.reserve(tried);
  std::mutex held;
  held.lock();
  for (pthread_t thread{}; started.size() < tried;) {
    void* heap = mmap(nullptr, kHeapBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (heap == MAP_FAILED) break;
    if (pthread_create(&thread, nullptr, wait, &held) != 0) {
      munmap(heap, kHeapBytes);
      break;
    }
    started.emplace_back(thread, heap);
  }
  held.unlock();
  for (const auto& [thread, heap] : started) {
    pthread_join(thread, nullptr);
    munmap(heap, kHeapBytes);
  }
  return started.size() == tried ? wanted : 1 + static_cast<int>(started.size() / 4);
}

bool IsMainThread() {
#ifdef ONNX_RESUME_LINUX
  return syscall(SYS_gettid) == getpid();
#else
  return std::this_thread::get_id() == loading_thread;
#endif
}

int ProcessId() { return getpid(); }

void OnFork(void (*before)(), void (*in_parent)(), void (*in_child)()) { pthread_atfork(before, in_parent, in_child); }

void WatchForStop() {
  for (const int signal : {SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU}) std::signal(signal, RequestStop);
  // Under nohup it stays ignored.
  if (std::signal(SIGHUP, RequestStop) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);
  // A reader of our messages that has gone must not take the run with it.
  std::signal(SIGPIPE, SIG_IGN);
}

int StopSignal() { return stop_signal; }

void InterruptOnCtrlC() { interrupts_on_ctrl_c = true; }

Interruptible::Interruptible(void (*interrupt)()) {
  if (!IsMainThread()) return;
  interrupt_work = interrupt;
  // The program may have changed its handler since the last time.
  if (!interrupts_on_ctrl_c || sigaction(SIGINT, nullptr, &programs_handler) != 0 ||
      programs_handler.sa_handler == SIG_DFL || programs_handler.sa_handler == SIG_IGN)
    return;
  struct sigaction ours = programs_handler;
  ours.sa_sigaction = InterruptAndPassOn;
  ours.sa_flags |= SA_SIGINFO;
  has_replaced_handler_ = sigaction(SIGINT, &ours, nullptr) == 0;
}

Interruptible::~Interruptible() {
  if (has_replaced_handler_) sigaction(SIGINT, &programs_handler, nullptr);
  if (IsMainThread()) interrupt_work = nullptr;
}

}  // namespace onnx_resume::platform
