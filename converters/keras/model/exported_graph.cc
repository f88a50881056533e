#include "converters/keras/model/exported_graph.h"

#include <algorithm>
#include <set>

#include "converters/assemble/objective.h"
#include "converters/keras/losses/losses.h"

namespace onnx_resume::keras {
namespace {

constexpr const char* kRemedy =
    "Leave out --graph, so that the graph is built from the model's config; if that has custom layers, give built-in "
    "ones with --model-config.";

// What the config shows of training. An exporter writes the model for inference, which has none of it.
struct TrainingFeatures {
  void Collect(const Json& json, bool trainable) {
    if (!json.is_structured()) return;
    const Json& config = Member(json, "config");
    const std::string type = TextMember(json, "class_name");
    trainable = trainable && Member(config, "trainable") != false;
    if (type == "BatchNormalization" && trainable) momenta.push_back(config.value("momentum", 0.99));
    if (type == "AddLoss" || type == "ActivityRegularization" || type == "GaussianNoise" || type == "Masking")
      lost.insert(type);
    for (const auto& [key, value] : config.items()) {
      const bool drops = (key.ends_with("dropout") || (key == "rate" && type.find("Dropout") != std::string::npos)) &&
                         value.is_number() && value != 0;
      if (drops) has_dropout = true;
      if (((key.ends_with("_regularizer") || key.ends_with("_constraint")) && !value.is_null()) ||
          (key == "mask_zero" && value == true))
        lost.insert(key);
    }
    for (const Json& child : json) Collect(child, trainable);
  }

  std::set<std::string> lost;
  std::vector<double> momenta;
  bool has_dropout = false;
};

}  // namespace

ExportedGraph::ExportedGraph(const std::filesystem::path& path, const Checkpoint& checkpoint, const Json& model,
                             const std::map<std::string, size_t>& given, Run& run) {
  TrainingFeatures features;
  features.Collect(model, /*trainable=*/true);
  if (!features.lost.empty())
    Refuse(Unsupported("the model has ", *features.lost.begin(),
                       ", which changes training and is not in an exported graph. ", kRemedy));
  const SourceGraph source = ReadSourceGraph(path);
  weights_ = WeightsOf(run);
  binding_ = Bind(source, weights_, given);

  std::set<size_t> normalized;
  const auto batch_norm = [&](const Node&, size_t running_mean, int64_t rank) {
    normalized.insert(running_mean);
    return BatchNormUse{!features.momenta.empty(), !checkpoint.dialect.keras3() && rank >= 4,
                        features.momenta.empty() ? 0 : features.momenta[0]};
  };
  forward_ = BuildForward(source, binding_, {batch_norm}, run);
  const auto is_running_mean = [](const NamedWeight& weight) {
    return weight.names[0].find("moving_mean") != std::string::npos ||
           (weight.names[0].find("batch_normalization") != std::string::npos && weight.names[0].ends_with("/2"));
  };
  const bool unlisted = std::ranges::count_if(weights_, is_running_mean) > std::ssize(features.momenta) &&
                        DumpJson(model).find("BatchNormalization") == std::string::npos;
  if (unlisted ||
      (!features.momenta.empty() && (normalized.size() != features.momenta.size() ||
                                     std::ranges::min(features.momenta) != std::ranges::max(features.momenta)))) {
    Refuse(
        Unsupported("the exporter has folded the model's batch normalization for inference, or the graph does not show "
                    "which layer each node is. ",
                    kRemedy));
  }
  if (features.has_dropout && !forward_.has_dropout)
    Refuse(Unsupported("the model has dropout, which the exporter has removed from the graph. ", kRemedy));
  run.Ask({"Does a custom layer behave differently in training, or add to the loss? Then export the live model.",
           "",
           {},
           "Custom layers do in training what the graph does, and add nothing to the loss."});

  Network& network = *forward_.network;
  std::vector<OutputName> outputs;
  for (const std::string& name : forward_.output_names) outputs.push_back({"", name});
  network.builder.SetPrefix("loss/");
  run.source["loss"] = DumpJson(checkpoint.loss);
  const auto loss_of = [&](size_t output, const Json& loss, const std::string& target) {
    return OutputLoss(loss, FlowOfGraphOutput(forward_.outputs[output]), target, checkpoint.dialect, network, run);
  };
  network.loss = TotalLoss({checkpoint.loss.empty() ? Json() : checkpoint.loss, checkpoint.loss_weights}, outputs, {},
                           network.builder, loss_of);
}

void ExportedGraph::RequireTrainedWeights(const Run& run) const {
  RequireBound(binding_, weights_, TrainedParameters(run),
               absl::StrCat("Export the graph from the very weights of the checkpoint. Or else: ", kRemedy));
}

}  // namespace onnx_resume::keras
