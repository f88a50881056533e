#include "converters/assemble/inference_graph.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <cmath>
#include <set>

#include "base/text.h"
#include "converters/graph/padding_rows.h"
#include "onnx_ext/run/build_model.h"

namespace onnx_resume {
namespace {

constexpr const char* kExportCall =
    "This call keeps every parameter: torch.onnx.export(copy.deepcopy(model), (example,), \"graph.onnx\", "
    "dynamo=False, training=torch.onnx.TrainingMode.TRAINING, do_constant_folding=False, opset_version=17, "
    "input_names=[\"x\"], dynamic_axes={\"x\": {0: \"batch\"}}). If the forward pass does not use a weight, freeze it "
    "with --freeze.";

// As people write one: 0.1, 0.05.
bool HasOneDigit(double number) {
  const double scaled = number / std::pow(10, std::floor(std::log10(number * 1.001)));
  return std::abs(scaled - std::round(scaled)) < 1e-3;
}

// A graph that was exported without its parameters has them as inputs.
void FillInputs(SourceGraph& source, const std::vector<NamedWeight>& weights) {
  Graph& graph = source.model.graph;
  Strings names;
  for (const ValueInfo& input : graph.inputs) names.push_back(input.name);
  const auto matches = MatchNames(names, weights, [](size_t, size_t) { return false; });
  std::vector<ValueInfo> data;
  for (size_t i = 0; i < names.size(); ++i) {
    const std::optional<size_t> weight = matches[i];
    if (weight && graph.inputs[i].type.shape == weights[*weight].value.shape()) {
      graph.initializers.push_back({names[i], weights[*weight].value});
    } else {
      data.push_back(graph.inputs[i]);
    }
  }
  graph.inputs = std::move(data);
}

class InferenceGraphRepairs : public GraphRepairs {
 public:
  InferenceGraphRepairs(Assembly& assembly, ModelHints hints) : a_(assembly), hints_(std::move(hints)) {}

  std::string Remedy() const override { return kExportCall; }

  void Prepare(SourceGraph& graph) override {
    is_complete_ = graph.is_captured();
    if (is_complete_) FreezeUntrained(graph.model);
    if (!a_.is_graph_alone && !is_complete_) FillInputs(graph, a_.weights);
    for (size_t i = 0; i < a_.weights.size(); ++i) {
      for (const std::string& name : a_.weights[i].names) index_of_[name] = i;
    }
  }

  ForwardHooks Hooks() override {
    return {[this](const Node& node, size_t mean, int64_t) { return UseOfBatchNorm(node, mean); },
            [this](size_t table) { return PaddingRowOf(table); },
            is_complete_ && a_.options.loss == kLossName ? kLossName : "",
            [this](size_t table) { return IsEmbedding(table); }};
  }

  void Finish(Forward& forward) override {
    for (const std::string& given : a_.options.padding_rows) {
      if (!used_paddings_.contains(given))
        Refuse(Invalid("--padding-idx '", given, "' names no table that the graph looks up. Its form is NAME=ROW."));
    }
    if (!is_complete_) RequireBuffers();
    if (!hints_.dropout.empty() && !forward.has_dropout) {
      Refuse(Invalid("the model has dropout (", hints_.dropout, "), which the exporter has removed from the graph. ",
                     kExportCall));
    }
    AskOnNormModes();
    if (is_complete_ && !a_.options.graph.empty()) {
      a_.run.Ask(
          {"Does the model have an autograd.Function or a hook that changes a gradient, or does its forward pass "
           "assign a new tensor to a buffer? A .pt2 file loses those. "
           "Then export from Python, with the module as `model`.",
           "",
           {},
           "The model has no derivative of its own, and changes buffers only in place."});
    }
    if (is_complete_) return;
    const std::string lost = a_.graph->in_training_mode ? "dropout inside attention" : "dropout";
    a_.run.Ask(
        {"Does the model use detach(), " + lost +
             ", or a buffer that its forward pass moves? A graph file loses those. Then export from Python, "
             "with the module as `model`.",
         "",
         {},
         "The model trains as its graph computes, with no detach(), " + lost + " or moving buffer that it lacks."});
  }

 private:
  // A checkpoint does not say which of its tensors are buffers, or are frozen.
  void FreezeUntrained(Model& model) {
    const std::set<std::string> untrained = absl::StrSplit(model.metadata[kUntrainedKey], '\n');
    model.metadata.erase(kUntrainedKey);
    if (a_.options.live) return;
    Strings names;
    for (const NamedTensor& initializer : model.graph.initializers) names.push_back(initializer.name);
    const auto matches = MatchNames(names, a_.weights, [](size_t, size_t) { return true; });
    for (size_t i = 0; i < names.size(); ++i) {
      const std::optional<size_t> weight = matches[i];
      if (weight && untrained.contains(names[i]) && MayBeParameter(a_.weights[*weight]))
        a_.options.freeze.push_back(a_.weights[*weight].names[0]);
    }
  }

  // The graph is the same for `table[ids]`, which takes negative ids. A capture has its own checks.
  bool IsEmbedding(size_t table) const {
    return !is_complete_ && a_.graph->from_torch() && table < a_.weights.size() &&
           a_.weights[table].names[0].ends_with("weight");
  }

  std::optional<size_t> BatchCounterOf(size_t running_mean) const {
    const auto found = index_of_.find(
        absl::StrCat(absl::StripSuffix(a_.weights[running_mean].names[0], "running_mean"), "num_batches_tracked"));
    return found != index_of_.end() && a_.weights[found->second].value.shape().empty() ? std::optional(found->second)
                                                                                       : std::nullopt;
  }

  // A batch normalization counts the batches that it sees in training mode.
  bool SeemsToTrain(const std::string& running_mean, std::optional<int64_t> seen) {
    const LoopEvidence& loop = a_.loop;
    if (seen == 0 && loop.has_stepped == true) {
      a_.run.Conclude(running_mean + " has never seen a batch, so its layer is in eval mode.");
      return false;
    }
    const bool is_multiple = seen && loop.updates > 0 && *seen % loop.updates == 0;
    // A count of 0 under plain SGD may also be that of a run that has not begun.
    if ((seen && *seen < loop.updates - 1) || (seen == 0 && !loop.has_stepped)) {
      lagging_.insert(running_mean);
    } else if (seen != loop.updates && !(loop.may_accumulate && is_multiple)) {
      doubtful_.insert(running_mean);
    }
    return true;
  }

  void AskOnNormModes() const {
    if (!lagging_.empty() && !a_.options.fresh_optimizer) {
      a_.run.Ask(
          {"These batch normalizations have seen fewer batches than the loop took. Are they in eval mode? If not, name "
           "them with --train.",
           "freeze",
           {lagging_.begin(), lagging_.end()}});
    }
    if (!doubtful_.empty()) {
      a_.run.Ask({"Was a batch normalization in eval mode?",
                  "freeze",
                  {doubtful_.begin(), doubtful_.end()},
                  "Batch normalization is in training mode."});
    }
  }

  BatchNormUse UseOfBatchNorm(const Node& node, size_t running_mean) {
    BatchNormUse use = BatchNormAsWritten(node);
    if (running_mean >= a_.weights.size()) return use;
    normalized_.insert(running_mean);
    use.unbiased = a_.graph->from_torch();
    use.counter = BatchCounterOf(running_mean);
    const double batches = use.counter ? a_.weights[*use.counter].value.Item() : 0;
    if (!a_.graph->in_training_mode && !is_complete_ && (use.counter || a_.is_graph_alone)) use.trains = true;
    if (a_.frozen[running_mean]) use.trains = false;
    if (use.trains && !a_.options.live && !a_.unfrozen[running_mean]) {
      const auto seen = use.counter ? std::optional(a_.weights[*use.counter].value.ToInts()[0]) : std::nullopt;
      use.trains = SeemsToTrain(a_.weights[running_mean].names[0], seen);
    }
    // A capture counts the batches by itself, and marks momentum=None with a negative one.
    if (is_complete_) {
      use.cumulative = use.momentum > 1;
      if (!use.cumulative) use.counter.reset();
      return use;
    }
    // For momentum=None the exporter writes the share of the next batch.
    if (use.trains && use.counter && batches > 0 && std::abs((1 - use.momentum) * (batches + 1) - 1) < 1e-3) {
      use.cumulative = !HasOneDigit(1 - use.momentum);
      if (use.cumulative) {
        a_.run.Conclude("Batch normalization has momentum=None.");
      } else {
        a_.run.Ask({"Does batch normalization have momentum=None? Then export the graph at another step.",
                    "",
                    {},
                    absl::StrCat("Batch normalization has momentum=", 1 - use.momentum, ".")});
      }
    }
    return use;
  }

  std::optional<int64_t> PaddingRowOf(size_t table) {
    if (table >= a_.weights.size()) return std::nullopt;
    const Parameter& parameter = a_.run.parameters[table];
    const int64_t rows = parameter.value.shape()[0];
    for (const std::string& given : a_.options.padding_rows) {
      const size_t split = given.rfind('=');
      const int64_t row = ParseWholeNumber(given.substr(split + 1)).value_or(rows);
      if (!Globs("", {given.substr(0, split)}).MatchAny(a_.NamesOf(table))) continue;
      used_paddings_.insert(given);
      if (given.ends_with("=none")) return std::nullopt;
      if (row < -rows || row >= rows)
        Refuse(Invalid("--padding-idx '", given, "' must end in =ROW, with a row of the table, or in =none."));
      return row < 0 ? row + rows : row;
    }
    if (!a_.graph->from_torch() || a_.frozen[table] || is_complete_) return std::nullopt;
    const std::optional<int64_t> row =
        FindPaddingRow(parameter, hints_.vocabulary == rows ? hints_.padding_token : std::nullopt);
    if (row) {
      a_.run.Conclude(
          absl::StrCat("Row ", *row, " of ", parameter.name, " has never had a gradient, so it is the padding_idx."));
    } else if (!EachRowHasHadGradients(parameter)) {
      a_.run.Ask({"Does " + parameter.name + " have a padding_idx, which exporters lose?",
                  "padding-idx",
                  {parameter.name + "=ROW"},
                  parameter.name + " has no padding_idx."});
    }
    return row;
  }

  // State that the forward pass moves, and that this graph would leave behind.
  void RequireBuffers() const {
    for (size_t i = 0; i < a_.weights.size(); ++i) {
      const std::string& name = a_.weights[i].names[0];
      if (a_.frozen[i]) continue;
      if (name.ends_with("weight_u") || name.ends_with("._u"))
        Refuse(Unsupported("spectral normalization moves ", name,
                           " in every forward pass, and no exporter keeps that. Remove it from the model."));
      const std::optional<size_t> counter = name.ends_with("running_mean") ? BatchCounterOf(i) : std::nullopt;
      if (counter && a_.weights[*counter].value.Item() > 0 && !normalized_.contains(i)) {
        Refuse(Invalid("no BatchNormalization node reads ", name,
                       ". The exporter has folded that layer for inference. ", kExportCall));
      }
    }
  }

  Assembly& a_;
  ModelHints hints_;
  bool is_complete_ = false;  // The graph is a capture, which has lost nothing.
  std::map<std::string, size_t> index_of_;
  std::set<std::string> used_paddings_;
  std::set<size_t> normalized_;  // Running means that a node reads.
  std::set<std::string> lagging_;
  std::set<std::string> doubtful_;
};

}  // namespace

std::unique_ptr<GraphRepairs> RepairsOfInferenceGraph(Assembly& assembly, ModelHints hints) {
  return std::make_unique<InferenceGraphRepairs>(assembly, std::move(hints));
}

}  // namespace onnx_resume
