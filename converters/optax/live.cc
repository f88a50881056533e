#include "converters/optax/live.h"

#include "converters/jaxpr/program.h"
#include "converters/optax/state.h"
#include "converters/optax/traced.h"

namespace onnx_resume::optax {
namespace {

Chain ChainIn(const Json& given, const Input& input, const Strings& no_decay) {
  Chain chain{.recipe = given.at("recipe"), .weights = given.at("weights"), .count = given.at("count")};
  for (const auto& [field, indices] : given.at("fields").items()) {
    for (const Json& index : indices) chain.fields[field].push_back(input.TensorAt(index));
  }
  chain.no_decay = no_decay;
  for (const size_t index : Member(given, "undecayed")) chain.undecayed.insert(index);
  if (given.contains("schedule")) chain.schedule = {"formula", {{"terms", jaxpr::ScheduleTerms(given["schedule"])}}};
  return chain;
}

// One chain for all the weights may stand in the state itself.
Json ChainsIn(const Json& state) {
  if (!state.contains("recipe")) return Member(state, "chains");
  Json chain = state;
  for (size_t position = 0; Json& weight : chain.at("weights")) weight = position++;
  return Json::array({chain});
}

// In JAX, a weight that the loss does not read has a gradient of 0, and still decays. PyTorch would pass it over.
void GiveZerosToUnused(const Run& run, Network& network) {
  const std::vector<Use> uses = UsesOf(network);
  for (const size_t index : TrainedParameters(run)) {
    if (uses[index] == Use::kUnused) network.loss = network.loss + Sum(ToFloat(network.parameters[index])) * 0;
  }
}

}  // namespace

Reader OpenLive(const Input& input, const ExportOptions& options) {
  const Json& state = input.state;
  Run run{.step = state.at(state.contains("step") ? "step" : "count"), .source = {.framework = "optax"}};
  std::map<size_t, size_t> parameter_of;
  for (const Json& weight : state.at("weights")) {
    parameter_of[weight.at("tensor")] = run.parameters.size();
    run.parameters.push_back({TextMember(weight, "name"), input.TensorAt(weight["tensor"])});
  }
  for (const Json& chain : ChainsIn(state)) AddChain(ChainIn(chain, input, options.no_decay), run);
  if (state.contains("traced")) AddTraced(state["traced"], input, run);
  if (!state.contains("jaxpr")) return ReaderOf(std::move(run));
  return [&input, parameter_of, read = ReaderOf(std::move(run))](Assembly& assembly) {
    read(assembly);
    const auto parameter = [&](size_t tensor) { return parameter_of.at(tensor); };
    jaxpr::BuildNetwork(input.state["jaxpr"], input.tensors, parameter, assembly);
    GiveZerosToUnused(assembly.run, *assembly.network);
  };
}

}  // namespace onnx_resume::optax
