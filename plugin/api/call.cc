#include "plugin/api/call.h"

#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/platform/file_watch.h"
#include "base/platform/process.h"
#include "base/refusal.h"

namespace onnx_resume {
namespace {

struct Gate {
  std::mutex mutex;
  std::condition_variable changed;
  int running = 0;
  bool is_forking = false;
  std::thread::id exiting;
};

// Never destroyed, and new in a forked child, where the old one's waiters do not exist.
Gate* gate = new Gate;
// A plugin calls back in.
thread_local int call_depth = 0;

void WaitForOtherCalls(std::unique_lock<std::mutex>& lock) {
  gate->changed.wait(lock, [] { return gate->running == (call_depth > 0 ? 1 : 0); });
}

void BeforeFork() {
  std::unique_lock lock(gate->mutex);
  gate->changed.wait(lock, [] { return !gate->is_forking; });
  gate->is_forking = true;
  WaitForOtherCalls(lock);
}

void AfterForkInParent() {
  const std::scoped_lock lock(gate->mutex);
  gate->is_forking = false;
  gate->changed.notify_all();
}

void AfterForkInChild() { gate = new Gate{.running = call_depth > 0 ? 1 : 0}; }

// exit() destroys its thread's objects first, before any static one and before the atexit handlers.
struct ExitWatch {
  ExitWatch() = default;
  ExitWatch(const ExitWatch&) = delete;
  ~ExitWatch() {
    std::unique_lock lock(gate->mutex);
    gate->exiting = std::this_thread::get_id();
    WaitForOtherCalls(lock);
  }
};

void WatchForExit() {
  if (!platform::IsMainThread()) return;
  thread_local const ExitWatch watch;
}

[[maybe_unused]] const bool is_watching = [] {
  platform::OnFork(BeforeFork, AfterForkInParent, AfterForkInChild);
  WatchForExit();
  return true;
}();

}  // namespace

CallInProgress::CallInProgress() {
  if (call_depth == 0) {
    WatchForExit();
    std::unique_lock lock(gate->mutex);
    gate->changed.wait(lock, [] { return !gate->is_forking; });
    if (gate->exiting != std::thread::id() && gate->exiting != std::this_thread::get_id())
      Refuse(absl::UnavailableError("the process is exiting."));
    ++gate->running;
    platform::FileWatch::KeepHandler();
  }
  ++call_depth;
}

CallInProgress::~CallInProgress() {
  if (--call_depth > 0) return;
  const std::scoped_lock lock(gate->mutex);
  --gate->running;
  gate->changed.notify_all();
}

bool IsExiting() {
  const std::scoped_lock lock(gate->mutex);
  return gate->exiting != std::thread::id();
}

}  // namespace onnx_resume
