// From a traced loss and a traced model to a Network.
#include <algorithm>

#include "converters/jaxpr/equation.h"
#include "converters/jaxpr/program.h"
#include "onnx_ext/run/build_model.h"

namespace onnx_resume::jaxpr {
namespace {

// The first with max and min in ScatterElements.
constexpr int64_t kNetworkOpset = 18;
constexpr int64_t kLargestInGraph = 1024;

// A loss function does not say which of its values is the model's output. It is the one that is made in the same way
// as the served output, back to the last weight.
class PredictionFinder {
 public:
  explicit PredictionFinder(const Network& network)
      : builder_(network.builder), trained_(builder_.Ancestors({network.loss})) {
    for (const Value parameter : network.parameters) is_weight_.insert(parameter.id());
    for (const int index : trained_) {
      const BuiltNode& node = builder_.node(index);
      const auto is_weight = [&](Value each) { return is_weight_.contains(each.id()); };
      const auto is_fixed = [&](Value each) { return !each || is_weight(each) || builder_.ConstantOf(each); };
      if (std::ranges::any_of(node.in, is_weight) && std::ranges::all_of(node.in, is_fixed))
        is_weight_.insert(node.out[0].id());
    }
  }

  Value Find(Value served) const {
    Values found;
    for (const int index : trained_) {
      const Value candidate = builder_.node(index).out[0];
      if (candidate.Is(served)) return served;
      if (builder_.node(index).depth == 0 && AreAlike(candidate, served, kMostLayersBack)) found.push_back(candidate);
    }
    return found.size() == 1 ? found[0] : served;
  }

 private:
  static constexpr int kMostLayersBack = 8;

  bool AreAlike(Value a, Value b, int depth) const {
    if (!a || !b || depth == 0) return false;
    if (a.Is(b)) return is_weight_.contains(a.id());
    const BuiltNode* own = builder_.ProducerOf(a) < 0 ? nullptr : &builder_.node(builder_.ProducerOf(a));
    const BuiltNode* other = own ? MadeBy(b, own->op) : nullptr;
    for (size_t i = 0; other && i < std::min(own->in.size(), other->in.size()); ++i) {
      if (AreAlike(own->in[i], other->in[i], depth - 1)) return true;
    }
    return false;
  }

  const GraphBuilder& builder_;
  std::vector<int> trained_;
  absl::flat_hash_set<int> is_weight_;
};

Value DeclareArray(const Json& array, Network& network, Pass& pass) {
  const std::string type = array.at("dtype");
  const DType computed = ComputedType(type);
  ValueInfo info{network.builder.UniqueName(array.at("name")), {IsFloat(computed) ? computed : DTypeFromName(type)}};
  Shape& shape = info.type.shape.emplace();
  for (const Json& extent : array.at("shape")) {
    shape.push_back(extent.is_number() ? extent.get<int64_t>() : -1);
    info.axis_names.push_back(extent.is_number() ? "" : extent.get<std::string>());
  }
  const Value leaf =
      (array.at("is_target") == true ? network.targets : network.inputs).emplace_back(network.builder.Leaf(info));
  for (int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] < 0) pass.axes.try_emplace(info.axis_names[axis], DimOf(leaf, axis));
  }
  return Cast(leaf, computed);
}

Value InComputedType(Value x) { return Cast(x, ComputedType(std::string(NameOf(x.dtype())))); }

}  // namespace

void BuildNetwork(const Json& program, const std::vector<NamedTensor>& tensors,
                  absl::FunctionRef<size_t(size_t)> parameter_of, Assembly& assembly) {
  Run& run = assembly.run;
  std::map<size_t, size_t> large;
  for (const size_t index : program.at("constants")) {
    if (tensors.at(index).tensor.count() <= kLargestInGraph) continue;
    large[index] = run.parameters.size();
    run.parameters.push_back({absl::StrCat("constants/", large.size() - 1), tensors[index].tensor});
  }
  Network& network = *(assembly.network = std::make_unique<Network>(run.parameters, kNetworkOpset));
  GraphBuilder& builder = network.builder;
  builder.Reserve(kLossName);
  builder.Reserve(kRateName);
  Pass serving{.builder = builder, .tensors = tensors, .gradients = program.at("gradients")};
  for (const auto& [index, parameter] : large) serving.constants[index] = InComputedType(network.parameters[parameter]);
  Values inputs;
  for (const size_t index : program.at("weights"))
    serving.weights[inputs.emplace_back(InComputedType(network.parameters[parameter_of(index)])).id()] =
        parameter_of(index);
  for (const Json& array : program.at("batch")) inputs.push_back(DeclareArray(array, network, serving));
  Strings names;
  for (const Json& name : program.at("outputs")) names.push_back(builder.UniqueName(name));

  Pass training = serving;
  training.training = &network;
  const Values served = Translate(serving, program.at("serving"), inputs);
  for (size_t i = 0; i < served.size(); ++i) network.outputs.push_back(builder.Distinct(served[i], names.at(i)));
  const Values results = Translate(training, program.at("training"), inputs);
  auto next = results.begin();
  network.loss = *next++;
  for (const size_t position : program.at("statistics"))
    network.statistics[parameter_of(program["weights"].at(position))] = *next++;
  network.predictions.assign(next, results.end());
  if (network.predictions.empty()) {
    const PredictionFinder finder(network);
    for (const Value output : served) network.predictions.push_back(finder.Find(output));
  }
  std::erase_if(network.lookups, [](const auto& entry) { return entry.second.empty(); });

  if (!training.draws.empty())
    run.Assume(
        "Dropout and other random layers keep their settings, but draw different random numbers than the source.");
  run.source.precision = program.at("precision");
  if (run.source.precision != "float32")
    run.Assume("The source computed in " + run.source.precision +
               ". Tensors keep their type, but each step computes in float32.");
}

}  // namespace onnx_resume::jaxpr
