// What the operators on oneDNN share.
#pragma once

#include <oneapi/dnnl/dnnl.hpp>

#include "plugin/trainer/operators/operators.h"

namespace onnx_resume {

using Layout = dnnl::memory::desc;

inline Layout Strided(const Shape& shape, const Ints& strides) {
  return {shape, dnnl::memory::data_type::f32, strides};
}
inline Layout RowMajor(const Shape& shape) { return Strided(shape, RowMajorStrides(shape)); }
inline Layout AnyLayout(const Shape& shape) {
  return {shape, dnnl::memory::data_type::f32, dnnl::memory::format_tag::any};
}

const dnnl::engine& Processor();
// With the scratch memory left to the caller.
dnnl::primitive_attr NewAttributes();

// Primitives that `work` makes and runs use up to that many of the runtime's threads. oneDNN's errors become refusals.
void OnThreads(OperatorCall& call, int threads, absl::FunctionRef<void(const dnnl::stream&)> work);

// A primitive, with copies into and out of the layouts that it has chosen.
class Pass {
 public:
  struct Operand {
    int role;
    Layout layout;
    float* data;
  };

  // The last operand is the result.
  Pass(const dnnl::primitive_desc& description, const std::vector<Operand>& operands);

  void Run(const std::vector<Operand>& operands, const dnnl::stream& stream, OperatorCall& call) const;

 private:
  struct Place {
    Layout chosen;
    dnnl::reorder copy = {};
  };

  dnnl::primitive primitive_;
  Layout scratch_;
  std::vector<Place> places_;
};

}  // namespace onnx_resume
