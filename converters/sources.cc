#include "converters/sources.h"

#include "base/folder.h"
#include "converters/assemble/questions.h"
#include "converters/convert.h"
#include "converters/keras/export.h"
#include "converters/keras/formats/readers.h"
#include "converters/keras/losses/losses.h"
#include "converters/onnx/model.h"
#include "converters/onnx/training_artifacts.h"
#include "converters/optax/live.h"
#include "converters/optax/saved.h"
#include "converters/reschedule.h"
#include "converters/tensorflow/saver.h"
#include "converters/torch/export.h"
#include "converters/torch/libraries/libraries.h"
#include "converters/torch/optimizer/schedulers.h"

namespace onnx_resume {

const std::vector<SourceEntry>& Sources() {
  static const SourceEntry::Options of_torch = {
      {"average_decay", "clip_global_norm", "freeze", "fresh_optimizer", "graph", "ignore_key", "loss", "loss_factor",
       "no_decay", "no_graph", "optimizer", "padding_idx", "param_names", "schedule", "steps_per_epoch", "train"},
      "Give a PyTorch checkpoint's model with --graph."};
  static const SourceEntry::Options of_live_torch = {
      {"clip_global_norm", "freeze", "fresh_optimizer", "graph", "loss", "no_graph", "padding_idx", "schedule",
       "steps_per_epoch", "train"},
      "The module and the optimizer show that."};
  static const SourceEntry::Options of_onnx = {
      {"clip_global_norm", "freeze", "fresh_optimizer", "loss", "loss_factor", "no_decay", "no_graph", "optimizer",
       "padding_idx", "schedule", "steps_per_epoch", "train"},
      "Leave it out."};
  static const SourceEntry::Options of_keras = {
      {"class_weight", "fresh_optimizer", "graph", "keras_backend", "loss", "model_config", "no_decay", "no_graph",
       "optimizer", "param_names", "sample_weight"},
      "In Keras, clipping and schedules belong to the optimizer's config, and freezing to the model's."};
  static const SourceEntry::Options of_optax = {{"graph", "loss", "no_decay"},
                                                "In Optax, clipping and schedules belong to the recipe."};
  static const SourceEntry::Options of_flax = {
      {"average_decay", "fresh_optimizer", "graph", "ignore_key", "loss", "no_decay", "no_graph", "optimizer"},
      "In Optax, clipping and schedules belong to --optimizer."};
  static const SourceEntry::Options of_saver = {
      {"average_decay", "feed", "freeze", "fresh_optimizer", "graph", "ignore_key", "loss", "no_decay", "no_graph",
       "optimizer", "param_names", "schedule", "steps_per_epoch"},
      "The graph says that, or takes it from --feed."};
  static const SourceEntry::Options of_artifacts = {{"freeze", "fresh_optimizer", "graph", "learning_rate", "no_decay",
                                                     "no_graph", "optimizer", "schedule", "steps_per_epoch"},
                                                    "The artifacts say that."};
  static const std::vector<SourceEntry> sources = {
      {"live PyTorch", "A module and its optimizer, in Python", of_live_torch, torch::IsLive, torch::OpenLive, true},
      {"live Keras", "A compiled model, in Python", of_keras, keras::IsLive, keras::Open<keras::ReadLive>, true},
      {"live Optax", "Parameters and their optimizer state, in Python", of_optax, optax::IsLive, optax::OpenLive, true},
      {"Orbax folder", "A checkpointer or a `CheckpointManager`; in Python", of_flax, optax::IsRestored,
       optax::OpenRestored, true},
      {"DeepSpeed ZeRO", "`save_checkpoint` in stages 1 to 3, from any number of ranks; also under a `Trainer`",
       of_torch, torch::IsDeepSpeed, torch::OpenDeepSpeed},
      {"stable-baselines3 zip", "`agent.save`", of_torch, torch::IsStableBaselines, torch::OpenStableBaselines},
      {"torch.save", "PyTorch 1.6 and later, Lightning, timm and MMEngine", of_torch, torch::IsZip,
       torch::Open<torch::ReadFile>},
      {"old torch.save", "PyTorch before 1.6, or with `_use_new_zipfile_serialization=False`", of_torch,
       torch::IsOldFile, torch::Open<torch::ReadFile>},
      {"safetensors", "`save_file` and `save_model`; weights only", of_torch, torch::IsSafetensors,
       torch::Open<torch::ReadFile>},
      {"sharded weights", "`save_pretrained`; give the `.index.json` or the folder", of_torch, torch::IsShardIndex,
       torch::Open<torch::ReadShards>},
      {"torch.distributed.checkpoint", "`save`, from any number of ranks", of_torch, torch::IsDistributed,
       torch::Open<torch::ReadDistributed>},
      {"ONNX Runtime Training", "`generate_artifacts` and `CheckpointState.save_checkpoint`", of_artifacts,
       IsTrainingArtifacts, OpenTrainingArtifacts},
      {"ONNX model", "Any exporter; a new run starts on it", of_onnx, IsOnnxModel, OpenOnnxModel},
      {"Keras HDF5", "`model.save` to `.h5` or `.hdf5`; `save_weights`, also to `.weights.h5`", of_keras, keras::IsHdf5,
       keras::Open<keras::ReadHdf5File>},
      {"Keras zip", "`model.save` to `.keras`", of_keras, keras::IsZip, keras::Open<keras::ReadZipFile>},
      {"Keras folder", "`model.save(..., zipped=False)`", of_keras, keras::IsFolder, keras::Open<keras::ReadFolder>},
      {"Keras pickle", "`pickle.dump(model)`, protocols 2 to 5", of_keras, keras::IsPickle,
       keras::Open<keras::ReadPickle>},
      {"SavedModel", "`model.save` to a folder, in Keras 2", of_keras, keras::IsSavedModel,
       keras::Open<keras::ReadSavedModelFolder>},
      {"TensorFlow 1 Saver", "`tf.train.Saver`, with its `.meta` file", of_saver, tf1::IsSaver, tf1::OpenSaver},
      {"tf.train.Checkpoint", "`Checkpoint.save`, `CheckpointManager`, and `save_weights` to a prefix, in Keras 2",
       of_keras, keras::IsTrainCheckpoint, keras::Open<keras::ReadTrainCheckpoint>},
      {"PyTorch folder", "transformers' `Trainer`, Accelerate's `save_state`, or a file for each part by hand",
       of_torch, torch::IsFolder, torch::Open<torch::ReadFolder>},
      {"Flax msgpack", "`flax.serialization.to_bytes`; or a folder with a `.msgpack` file for each part", of_flax,
       optax::IsMsgpack, optax::OpenMsgpack},
      {"Orbax folder", "", of_flax, optax::IsOrbaxFolder, optax::OpenOrbaxFolder},
  };
  return sources;
}

namespace {

constexpr Vocabulary kVocabulary = {keras::LossOnGraphOutput, RecipeOfOption, torch::NamedSchedule,
                                    torch::CallOfNamedSchedule, torch::NewOptimizers};

const SourceEntry* SourceOf(const Input& input) {
  const auto found = std::ranges::find_if(Sources(), [&](const SourceEntry& each) {
    return each.is_live == !input.state.is_null() && each.recognizes(input);
  });
  return found == Sources().end() ? nullptr : &*found;
}

class OpenSource {
 public:
  OpenSource(const SourceEntry& entry, const Input& input, const Json& given, bool as_keywords) : name_(entry.name) {
    for (const auto& [key, value] : given.items()) {
      if (!IsGiven(value) || key == "plain_loop" || std::ranges::count(entry.options.keys, key) > 0) continue;
      Refuse(Invalid(
          OptionName(key, as_keywords), " does not apply to this source (", entry.name, "). ",
          key == "learning_rate" ? "Export first, and then export that run file with it." : entry.options.instead));
    }
    options = OptionsFromJson(given);
    options.live = entry.is_live;
    options.as_keywords = as_keywords;
    options.graph_in_memory = torch::CapturedGraph(input, options.graph);
    reader_ = entry.open(input, options);
  }

  // It uses up the source, so call it on a copy to try again.
  Exported Export() && {
    Exported exported = Assemble(reader_, options, kVocabulary);
    if (exported.run.source.format.empty()) exported.run.source.format = name_;
    return exported;
  }

  ExportOptions options;

 private:
  std::string_view name_;
  Reader reader_;
};

OpenSource OpenFile(const std::filesystem::path& path, const Json& options, bool as_keywords) {
  const Input input{path, MapIfFile(path)};
  const SourceEntry* entry = At(path.string(), [&] { return SourceOf(input); });
  if (!entry && !std::filesystem::is_directory(path) && Bytes::MapFile(path).size() == 0)
    Refuse(Corrupt(path.string(), " is empty. Copy or save the checkpoint again."));
  return At(path.string(), [&] {
    if (entry) return OpenSource(*entry, input, options, as_keywords);
    Refuse(
        Invalid("this is not a checkpoint in a supported format. Give one from Keras, TensorFlow, PyTorch or Flax, or "
                "an ONNX model; `onnx-resume support` lists the formats."));
  });
}

Exported Settled(OpenSource source) {
  const ExportOptions options = source.options;
  Exported exported = std::move(source).Export();
  SettleQuestions(options, exported.run);
  return exported;
}

}  // namespace

std::string_view FormatOf(const std::filesystem::path& path) {
  const SourceEntry* entry = Attempt([&] { return SourceOf({path, MapIfFile(path)}); }).value_or(nullptr);
  return entry ? entry->name : "";
}

bool IsOnnxFile(const std::filesystem::path& path) {
  const Input input{path, MapIfFile(path)};
  return IsOnnxModel(input) && SourceOf(input)->recognizes == IsOnnxModel;
}

Exported ExportCheckpoint(const std::filesystem::path& path, const Json& options, bool as_keywords) {
  if (AsksToReschedule(path, options)) return Rescheduled(path, options, as_keywords);
  OpenSource source = OpenFile(path, options, as_keywords);
  return At(path.string(), [&] { return Settled(std::move(source)); });
}

Exported ExportLive(const Json& state, const std::vector<NamedTensor>& tensors, const Json& options) {
  const Input input{.state = state, .tensors = tensors};
  const SourceEntry* entry = SourceOf(input);
  if (!entry) Refuse(Invalid("'", TextMember(state, "framework"), "' is not a supported framework."));
  // A live module may give only the graph, for the weights and the optimizer of a checkpoint.
  const std::string checkpoint = TextMember(state, "checkpoint");
  OpenSource source = checkpoint.empty() ? OpenSource(*entry, input, options, /*as_keywords=*/true)
                                         : OpenFile(checkpoint, options, /*as_keywords=*/true);
  if (!checkpoint.empty()) source.options.graph_in_memory = torch::CapturedGraph(input, {});
  Exported exported = Settled(std::move(source));
  for (const Json& assumption : Member(state, "assumptions")) exported.run.Assume(assumption.get<std::string>());
  for (const auto& [key, text] : Member(state, "source").items()) exported.run.source.SetText(key, text);
  exported.run.source.history = Member(state, "history");
  exported.run.source.call = Member(state, "call");
  if (const Json& loop = Member(state, "loop"); !loop.is_null()) exported.run.source.loop = loop;
  return exported;
}

Exported ExportRun(Run run, const ExportOptions& options) {
  return Assemble(ReaderOf(std::move(run)), options, kVocabulary);
}

PartialExport ReadPartially(const std::filesystem::path& path, const Json& options) {
  OpenSource source = OpenFile(path, options, /*as_keywords=*/false);
  const auto attempt = [&] {
    return Attempt([&] { return At(path.string(), [&] { return OpenSource(source).Export(); }); });
  };
  absl::StatusOr<Exported> exported = attempt();
  PartialExport partial{.obstacle = exported.status()};
  source.options.no_graph = true;
  if (!exported.ok()) exported = attempt();
  partial.optimizer_obstacle = exported.status();
  source.options.weights_only = true;
  if (!exported.ok()) exported = attempt();
  partial.exported = OrRefuse(std::move(exported));
  return partial;
}

}  // namespace onnx_resume
