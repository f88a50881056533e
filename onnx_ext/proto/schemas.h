#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "onnx_ext/model.h"

namespace onnx_resume {

// What ONNX's operator schemas say about nodes, one node at a time.
// An extent below -1 is a symbol: two axes with the same symbol have the same length.
class Schemas {
 public:
  explicit Schemas(int64_t opset);
  ~Schemas();

  // `constant` is the value, if it is known and small.
  void Declare(const std::string& name, const TensorType& type, const Tensor* constant = nullptr);

  // Verifies the node and infers its outputs from the declared inputs.
  std::vector<TensorType> Infer(const Node& node);

  // The body by which the standard defines the operator, with the node's attributes filled in.
  std::optional<Function> Expand(const Node& node);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace onnx_resume
