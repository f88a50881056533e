#pragma once

namespace onnx_resume {

// One call of the C interface, for as long as it runs. A fork waits for the calls under way, so that the child finds no
// lock taken and no state half written. So does an exit, which would destroy the libraries under them.
class CallInProgress {
 public:
  // Refuses once another thread has begun the exit.
  CallInProgress();
  CallInProgress(const CallInProgress&) = delete;
  ~CallInProgress();
};

bool IsExiting();

}  // namespace onnx_resume
