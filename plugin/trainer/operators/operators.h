// The trainer's own operators, which ONNX Runtime calls for the nodes of kKernelDomain. All give float32.
#pragma once

#include <functional>
#include <memory>

#include "optimizers/kernel/broadcast_loop.h"

struct OrtApi;
struct OrtCustomOpDomain;

namespace onnx_resume {

class OperatorCall {
 public:
  struct Input {
    void* data;
    DType dtype;
    Shape shape;

    float* floats() const { return static_cast<float*>(data); }
    std::span<const int64_t> integers() const {
      return {static_cast<const int64_t*>(data), static_cast<size_t>(ElementCount(shape))};
    }
  };

  virtual ~OperatorCall() = default;

  virtual float* Output(size_t index, const Shape& shape) = 0;
  // From the runtime's own pool. It lasts as long as the call.
  virtual void* Scratch(size_t bytes) = 0;
  virtual void ParallelFor(int64_t count, absl::FunctionRef<void(int64_t)> task) = 0;

  std::vector<Input> inputs;
  int threads = 1;
};

using AttributeReader = absl::FunctionRef<Ints(const char* name)>;
// That of one node. It may keep what it has prepared for the shapes of its last call.
using Operator = std::function<void(OperatorCall&)>;

Operator NewLoop(AttributeReader attribute);
Operator NewDraw(AttributeReader attribute);
Operator NewMaxPooling(AttributeReader attribute);
Operator NewSoftmax(AttributeReader attribute);
Operator NewScatterAdd(AttributeReader attribute);
Operator NewProductOverRows(AttributeReader attribute);
Operator NewLstm(AttributeReader attribute);
Operator NewLstmGradient(AttributeReader attribute);
Operator NewConvolution(AttributeReader attribute);
Operator NewConvolutionInputGradient(AttributeReader attribute);
Operator NewConvolutionKernelGradient(AttributeReader attribute);

// It must outlive the sessions that use it.
std::shared_ptr<OrtCustomOpDomain> NewKernelDomain(int threads);

}  // namespace onnx_resume
