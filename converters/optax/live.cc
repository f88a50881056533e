#include "converters/optax/live.h"

#include "converters/optax/state.h"

namespace onnx_resume::optax {

Reader OpenLive(const Input& input, const ExportOptions& options) {
  const Json& state = input.state;
  std::vector<NamedTensor> weights;
  for (const Json& weight : state.at("weights"))
    weights.push_back({TextMember(weight, "name"), input.TensorAt(weight.at("tensor"))});
  std::map<std::string, std::vector<Tensor>> fields;
  for (const auto& [field, indices] : state.at("fields").items()) {
    for (const Json& index : indices) fields[field].push_back(input.TensorAt(index));
  }
  return ReaderOf(RunOfState(state.at("recipe"), weights, fields, state.at("count").get<int64_t>(), options.no_decay));
}

}  // namespace onnx_resume::optax
