#include "converters/keras/model/network.h"

#include <absl/strings/str_join.h>

#include <algorithm>

#include "converters/keras/losses/losses.h"
#include "converters/keras/model/functional.h"
#include "converters/keras/model/regularizers.h"
#include "onnx_ext/run/build_model.h"

namespace onnx_resume::keras {
namespace {

std::vector<OutputName> OutputsOf(const Json& model) {
  if (TextMember(model, "class_name") == "Sequential") return {{"", LayerName(LayersOf(model).back())}};
  std::vector<OutputName> outputs;
  for (const Endpoint& exit : Endpoints(model, "output_layers"))
    outputs.push_back({exit.key, LayerName(LayersOf(model)[exit.layer])});
  return outputs;
}

}  // namespace

std::vector<WeightSpec> DiscoverWeights(const Json& model, const Dialect& dialect) {
  Network scratch({});
  Run unread;
  std::map<std::vector<int>, std::pair<WeightSpec, Value>> found;
  const auto declare = [&](const WeightSpec& spec) {
    if (!found.contains(spec.order))
      found[spec.order] = {spec, scratch.builder.Leaf({spec.name, {DType::kFloat32, spec.shape}})};
    return found[spec.order].second;
  };
  Tracer tracer(model, dialect, scratch, {declare, &unread});
  tracer.Run(tracer.DeclareInputs(), /*training=*/false);
  std::vector<WeightSpec> weights;
  weights.reserve(found.size());
  for (const auto& [order, weight] : found) weights.push_back(weight.first);
  return weights;
}

std::vector<Use> BuildNetwork(const Json& model, const Objective& objective, const Dialect& dialect,
                              const std::vector<WeightSpec>& weights, Run& run, Network& network) {
  GraphBuilder& builder = network.builder;
  std::map<std::string, size_t> index_of;
  for (size_t i = 0; i < weights.size(); ++i) index_of[weights[i].name] = i;
  const Tracer::Hooks hooks = {
      [&](const WeightSpec& spec) { return ToFloat(network.parameters[index_of.at(spec.name)]); }, &run};
  builder.Reserve(kLossName);
  builder.Reserve(kRateName);

  Tracer inference(model, dialect, network, hooks);
  const Flows inputs = inference.DeclareInputs();
  for (const Flow& input : inputs) network.inputs.push_back(input.value);
  const std::vector<OutputName> outputs = OutputsOf(model);
  const Flows served = inference.Run(inputs, /*training=*/false);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const std::string& name = outputs[i].name();
    network.outputs.push_back(
        builder.Distinct(served.at(i).value, builder.UniqueName(name == "y" ? "y_predicted" : name)));
  }

  Tracer training(model, dialect, network, hooks);
  const Flows predictions = training.Run(inputs, /*training=*/true);
  for (const Flow& prediction : predictions) network.predictions.push_back(prediction.value);
  builder.SetPrefix("loss/");
  for (const WeightSpec& weight : weights) {
    if (weight.regularizer.is_null() || (!weight.trainable && dialect.AtLeast(3, 1))) continue;
    training.penalties.push_back(
        At("the weight " + weight.name, [&] { return Penalty(weight.regularizer, hooks.weight(weight)); }));
  }
  if (objective.loss.empty() && std::ranges::none_of(LayersOf(model), [](const Json& layer) {
        return TextMember(layer, "class_name") == "AddLoss";
      })) {
    Refuse(Invalid("the checkpoint does not name a loss. Give it with --loss NAME or --loss FILE.json."));
  }
  network.loss =
      TotalLoss({objective.loss.empty() ? Json() : objective.loss, objective.loss_weights}, outputs, training.penalties,
                builder, [&](size_t output, const Json& loss, const std::string& target) {
                  return OutputLoss(loss, predictions.at(output), target, dialect, network, run, objective.weighting);
                });
  for (const auto& [name, value] : training.statistics) network.statistics[index_of.at(name)] = value;
  for (const auto& [name, lookups] : training.lookups) network.lookups[index_of.at(name)] = lookups;

  if (dialect.keras3() && dialect.backend.empty() &&
      std::ranges::any_of(predictions, [](const Flow& flow) { return static_cast<bool>(flow.logits); })) {
    run.Assume(
        "The loss takes the logits of its softmax or sigmoid, as on TensorFlow. Other backends round probabilities "
        "below 1e-7 up to that; see --keras-backend.");
  }
  training.policies.erase("float32");
  run.source.precision = training.policies.empty() ? "float32" : absl::StrJoin(training.policies, ", ");
  if (!training.policies.empty()) {
    run.Assume("The source computed under the policy " + run.source.precision +
               ". Tensors keep their type, but each step computes in float32.");
  }
  return UsesOf(network);
}

}  // namespace onnx_resume::keras
