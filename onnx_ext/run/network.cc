#include "onnx_ext/run/network.h"

namespace onnx_resume {
namespace {

Noise NewNoise(GraphBuilder& builder, Value step) {
  const Value seed = builder.Leaf({kSeedName, {DType::kInt64, Shape{}}});
  return {seed, step, builder.Leaf({kNoiseActiveName, {DType::kBool, Shape{}}})};
}

}  // namespace

Network::Network(const std::vector<Parameter>& run_parameters, int64_t opset)
    : builder(opset),
      step(builder.Leaf({std::string(kStepName), {DType::kInt64, Shape{}}})),
      noise(NewNoise(builder, step)) {
  for (const Parameter& parameter : run_parameters)
    parameters.push_back(builder.Leaf(NamedTensor{parameter.name, parameter.value}));
}

}  // namespace onnx_resume
