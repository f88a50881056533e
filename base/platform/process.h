// Threads, forks and signals.
#pragma once

namespace onnx_resume::platform {

int CoreCount();
// How many of the `wanted` threads, this one included, can run with room to spare. A pool hangs if one cannot start.
int UsableThreads(int wanted);
bool IsMainThread();

// It differs in a forked child.
int ProcessId();
void OnFork(void (*before)(), void (*in_parent)(), void (*in_child)());

// From now on, Ctrl-C, SIGTERM, SIGHUP and the warnings of batch systems only set StopSignal.
void WatchForStop();
// The first of those that has arrived, or 0.
int StopSignal();

// From now on, Ctrl-C also interrupts what is Interruptible, before it goes to the program's own handler.
void InterruptOnCtrlC();

// While it lives on the main thread, a request to stop calls `interrupt` from the signal's handler.
class Interruptible {
 public:
  explicit Interruptible(void (*interrupt)());
  Interruptible(const Interruptible&) = delete;
  ~Interruptible();

 private:
  bool has_replaced_handler_ = false;
};

}  // namespace onnx_resume::platform
