#pragma once

#include <memory>
#include <span>
#include <vector>

#include "onnx_ext/model.h"

namespace onnx_resume {

// A model on ONNX Runtime's CPU provider.
class Session {
 public:
  static std::unique_ptr<Session> Create(const Model& model, int threads);
  ~Session();

  // One tensor for each input of the graph, in order. Their bytes are borrowed, not copied.
  // The results are views of the runtime's memory, and last until the next call.
  // On the main thread, a request to stop cancels it.
  std::vector<Tensor> Run(std::span<const Tensor> inputs);

 private:
  struct Runtime;
  explicit Session(std::unique_ptr<Runtime> runtime);

  std::unique_ptr<Runtime> runtime_;
};

}  // namespace onnx_resume
