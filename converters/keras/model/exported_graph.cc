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

class ExportedGraphRepairs : public GraphRepairs {
 public:
  ExportedGraphRepairs(const Checkpoint& checkpoint, const Json& model, Assembly& assembly)
      : checkpoint_(checkpoint),
        assembly_(assembly),
        lists_batch_norm_(DumpJson(model).find("BatchNormalization") != std::string::npos) {
    features_.Collect(model, /*trainable=*/true);
    if (!features_.lost.empty())
      Refuse(Unsupported("the model has ", *features_.lost.begin(),
                         ", which changes training and is not in an exported graph. ", kRemedy));
  }

  std::string Remedy() const override {
    return absl::StrCat("Export the graph from the very weights of the checkpoint. Or else: ", kRemedy);
  }

  ForwardHooks Hooks() override {
    return {[this](const Node&, size_t running_mean, int64_t rank) {
      normalized_.insert(running_mean);
      return BatchNormUse{!features_.momenta.empty(), !checkpoint_.dialect.keras3() && rank >= 4,
                          features_.momenta.empty() ? 0 : features_.momenta[0]};
    }};
  }

  void Finish(Forward& forward) override {
    const auto is_running_mean = [](const NamedWeight& weight) {
      return weight.names[0].find("moving_mean") != std::string::npos ||
             (weight.names[0].find("batch_normalization") != std::string::npos && weight.names[0].ends_with("/2"));
    };
    const bool unlisted =
        std::ranges::count_if(assembly_.weights, is_running_mean) > std::ssize(features_.momenta) && !lists_batch_norm_;
    if (unlisted ||
        (!features_.momenta.empty() && (normalized_.size() != features_.momenta.size() ||
                                        std::ranges::min(features_.momenta) != std::ranges::max(features_.momenta)))) {
      Refuse(Unsupported(
          "the exporter has folded the model's batch normalization for inference, or the graph does not show "
          "which layer each node is. ",
          kRemedy));
    }
    if (features_.has_dropout && !forward.has_dropout)
      Refuse(Unsupported("the model has dropout, which the exporter has removed from the graph. ", kRemedy));
    assembly_.run.Ask(
        {"Does a custom layer behave differently in training, or add to the loss? Then export the live model.",
         "",
         {},
         "Custom layers do in training what the graph does, and add nothing to the loss."});

    Network& network = *forward.network;
    std::vector<OutputName> outputs;
    for (const std::string& name : forward.output_names) outputs.push_back({"", name});
    network.builder.SetPrefix("loss/");
    const auto loss_of = [&](size_t output, const Json& loss, const std::string& target) {
      return OutputLoss(loss, FlowOfGraphOutput(forward.outputs[output]), target, checkpoint_.dialect, network,
                        assembly_.run, assembly_.options.weighting);
    };
    network.loss = TotalLoss({checkpoint_.loss.empty() ? Json() : checkpoint_.loss, checkpoint_.loss_weights}, outputs,
                             {}, network.builder, loss_of);
  }

 private:
  const Checkpoint& checkpoint_;
  Assembly& assembly_;
  bool lists_batch_norm_;
  TrainingFeatures features_;
  std::set<size_t> normalized_;
};

}  // namespace

std::unique_ptr<GraphRepairs> RepairsOfExportedGraph(const Checkpoint& checkpoint, const Json& model,
                                                     Assembly& assembly) {
  return std::make_unique<ExportedGraphRepairs>(checkpoint, model, assembly);
}

}  // namespace onnx_resume::keras
