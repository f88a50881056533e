#include "converters/live.h"

#include <algorithm>

#include "base/refusal.h"
#include "converters/assemble/questions.h"
#include "converters/config/config.h"
#include "converters/config/options.h"
#include "converters/host.h"
#include "converters/keras/export.h"
#include "converters/optax/state.h"
#include "converters/torch/export.h"

namespace onnx_resume {
namespace {

using Tensors = const std::vector<NamedTensor>&;

const Tensor& TensorAt(Tensors tensors, const Json& index) { return tensors.at(index.get<size_t>()).tensor; }

torch::Checkpoint TorchCheckpoint(const Json& state, Tensors tensors) {
  torch::Checkpoint checkpoint{"live PyTorch", "torch " + TextMember(state, "version")};
  for (const Json& weight : state.at("weights"))
    checkpoint.weights.push_back({weight.at("names").get<Strings>(), TensorAt(tensors, weight.at("tensor"))});
  for (const Json& given : state.at("optimizers")) {
    torch::StoredOptimizer& optimizer =
        checkpoint.optimizers.emplace_back("optimizer", given.at("class").get<std::string>(), given.at("groups"));
    for (const Json& scheduler : given.at("schedulers")) optimizer.schedulers.push_back(scheduler);
    for (size_t number = 0; const Json& slots : given.at("state")) {
      torch::Slots& own = optimizer.state[absl::StrCat(number++)];
      for (const auto& [name, index] : slots.items()) own[name] = TensorAt(tensors, index);
    }
  }
  checkpoint.scaler = Member(state, "scaler");
  checkpoint.shows_no_clipping = Member(state, "unclipped") == true;
  checkpoint.is_known_new = Member(state, "is_new") == true;
  if (Member(state, "step").is_number()) checkpoint.batches = state["step"].get<int64_t>();
  return checkpoint;
}

keras::Checkpoint KerasCheckpoint(const Json& state, Tensors tensors) {
  keras::Checkpoint checkpoint{.format = "live Keras", .model_config = Member(state, "model_config")};
  checkpoint.TakeVersion(TextMember(state, "version"), TextMember(state, "backend"));
  checkpoint.TakeTrainingConfig(state);
  for (const Json& layer : state.at("layers")) {
    keras::StoredObject& stored =
        checkpoint.model.children.emplace_back(TextMember(layer, "name"), TextMember(layer, "name"));
    for (const Json& weight : layer.at("weights")) {
      stored.variables.push_back({TextMember(weight, "name"), TensorAt(tensors, weight.at("tensor")),
                                  weight["tensor"].get<size_t>(), Member(weight, "decays") != false});
    }
  }
  checkpoint.slots_are_linked = !checkpoint.dialect.keras3();
  for (const Json& given : state.at("optimizers")) {
    keras::StoredOptimizer& optimizer = checkpoint.optimizers.emplace_back();
    for (const Json& index : Member(given, "variables")) optimizer.variables.push_back({"", TensorAt(tensors, index)});
    for (const auto& [name, index] : Member(given, "scalars").items())
      optimizer.scalars[name] = TensorAt(tensors, index);
    for (const Json& slot : Member(given, "slots"))
      optimizer.linked_slots[{slot.at(0).get<size_t>(), slot.at(1).get<std::string>()}] = TensorAt(tensors, slot.at(2));
    if (checkpoint.slots_are_linked)
      optimizer.generation = given.contains("variables") ? keras::Generation::kKeras2 : keras::Generation::kLegacy;
  }
  return checkpoint;
}

Exported OptaxRun(const Json& state, Tensors tensors, const ExportOptions& options) {
  std::vector<NamedTensor> weights;
  for (const Json& weight : state.at("weights"))
    weights.push_back({TextMember(weight, "name"), TensorAt(tensors, weight.at("tensor"))});
  std::map<std::string, std::vector<Tensor>> fields;
  for (const auto& [field, indices] : state.at("fields").items()) {
    for (const Json& index : indices) fields[field].push_back(TensorAt(tensors, index));
  }
  return WithGraph(
      optax::RunOfState(state.at("recipe"), weights, fields, state.at("count").get<int64_t>(), options.no_decay),
      options.graph, options.loss);
}

struct LiveSource {
  std::string_view name;
  std::vector<std::string_view> options;
  std::string_view remedy;
  Exported (*read)(const Json& state, Tensors, const ExportOptions&);
};

const std::vector<LiveSource>& LiveSources() {
  static const std::vector<LiveSource> sources = {
      {"torch",
       {"clip_global_norm", "freeze", "fresh_optimizer", "graph", "loss", "no_graph", "padding_idx", "schedule",
        "steps_per_epoch", "train"},
       "Check its spelling.",
       [](const Json& state, Tensors tensors, const ExportOptions& options) {
         return torch::Export(TorchCheckpoint(state, tensors), options);
       }},
      {"keras",
       {"fresh_optimizer", "graph", "keras_backend", "loss", "model_config", "no_decay", "no_graph", "optimizer",
        "param_names"},
       "Check its spelling. In Keras, clipping and schedules belong to the optimizer, and freezing to the layers.",
       [](const Json& state, Tensors tensors, const ExportOptions& options) {
         return keras::Export(KerasCheckpoint(state, tensors), options);
       }},
      {"optax",
       {"graph", "loss", "no_decay"},
       "Check its spelling. In Optax, clipping and schedules belong to the recipe.",
       OptaxRun},
  };
  return sources;
}

}  // namespace

Exported ExportLive(const Json& state, const std::vector<NamedTensor>& tensors, const Json& given_options) {
  const LiveSource* source = FindEntry(LiveSources(), TextMember(state, "framework"));
  if (!source) Refuse(Invalid("the framework must be one of ", EntryNames(LiveSources()), "."));
  for (const auto& [key, value] : given_options.items()) {
    if (key != "plain_loop" && std::ranges::count(source->options, key) == 0)
      Refuse(Invalid("a live export from ", source->name, " has no option `", key, "`. ", source->remedy));
  }
  ExportOptions options = OptionsFromJson(given_options);
  options.live = true;
  Exported exported = source->read(state, tensors, options);
  SettleQuestions(options, exported.run);
  for (const Json& assumption : Member(state, "assumptions")) exported.run.Assume(assumption.get<std::string>());
  for (const auto& [key, value] : Member(state, "source").items()) exported.run.source[key] = value.get<std::string>();
  if (Member(state, "asks_origins") == true) exported.run.source["origins"] = DumpJson(exported.origins);
  return exported;
}

ExportOptions OptionsFromJson(const Json& json) {
  Config c(json);
  const Json& schedule = c.Get("schedule");
  ExportOptions options{.model_config = c.Get("model_config"),
                        .loss = c.Get("loss"),
                        .optimizer = c.Get("optimizer"),
                        .param_names = c.Texts("param_names"),
                        .no_decay = c.Texts("no_decay"),
                        .keras_backend = c.Text("keras_backend"),
                        .graph = c.Text("graph"),
                        .schedule = schedule.is_string() ? ParseCall(schedule.get<std::string>()) : schedule,
                        .freeze = c.Texts("freeze"),
                        .train = c.Texts("train"),
                        .padding_rows = c.Texts("padding_idx"),
                        .ignore_keys = c.Texts("ignore_key"),
                        .plain_loop = c.Flag("plain_loop"),
                        .fresh_optimizer = c.Flag("fresh_optimizer"),
                        .no_graph = c.Flag("no_graph"),
                        .as_keywords = true};
  if (c.Has("loss_factor")) options.loss_factor = c.Number("loss_factor");
  if (c.Has("steps_per_epoch")) options.steps_per_epoch = c.Count("steps_per_epoch");
  if (c.Has("clip_global_norm")) options.clip_global_norm = c.Number("clip_global_norm");
  c.Finish();
  return options;
}

}  // namespace onnx_resume
