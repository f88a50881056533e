// The first matrix, transposed, times the second, on oneDNN.
#include <algorithm>

#include "plugin/trainer/operators/onednn.h"

namespace onnx_resume {

Operator NewProductOverRows(AttributeReader /*attribute*/) {
  return [pass = std::optional<Pass>(), rows = Ints()](OperatorCall& call) mutable {
    const OperatorCall::Input& left = call.inputs.at(0);
    const OperatorCall::Input& right = call.inputs.at(1);
    const Shape shape = {left.shape.at(1), right.shape.at(1)};
    float* const result = call.Output(0, shape);
    if (left.shape[0] == 0) return static_cast<void>(std::fill_n(result, ElementCount(shape), 0));
    OnThreads(call, call.threads, [&](const dnnl::stream& stream) {
      const std::vector<Pass::Operand> operands = {
          {DNNL_ARG_SRC, Strided({shape[0], left.shape[0]}, {1, shape[0]}), left.floats()},
          {DNNL_ARG_WEIGHTS, RowMajor(right.shape), right.floats()},
          {DNNL_ARG_DST, RowMajor(shape), result}};
      if (!pass || rows != Ints{left.shape[0], right.shape[0]}) {
        pass.emplace(dnnl::matmul::primitive_desc(Processor(), operands[0].layout, operands[1].layout,
                                                  operands[2].layout, NewAttributes()),
                     operands);
        rows = {left.shape[0], right.shape[0]};
      }
      pass->Run(operands, stream, call);
    });
  };
}

}  // namespace onnx_resume
