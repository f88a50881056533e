#include "converters/export.h"

#include "base/folder.h"
#include "base/refusal.h"
#include "converters/assemble/questions.h"
#include "converters/keras/export.h"
#include "converters/reading.h"
#include "converters/torch/export.h"
#include "onnx_ext/lower/lower.h"
#include "onnx_ext/proto/model_file.h"
#include "onnx_ext/run/build_model.h"
#include "onnx_ext/run/run_file.h"

namespace onnx_resume {
namespace {

// An option that is ignored would leave the user believing that it was applied.
void RefuseGiven(std::initializer_list<std::pair<const char*, bool>> options, std::string_view reason) {
  for (const auto& [name, given] : options) {
    if (given) Refuse(Invalid(name, " does not apply to ", reason));
  }
}

// Exports a file that has been read already. The last attempt may use it up.
using Exporter = std::function<Exported(const ExportOptions&, bool is_last)>;

template <typename Checkpoint, typename Export>
Exporter Trying(const std::filesystem::path& path, Checkpoint checkpoint, Export export_it) {
  return [path, export_it, read = std::move(checkpoint)](const ExportOptions& options, bool is_last) mutable {
    return At(path.string(), [&] { return export_it(is_last ? std::move(read) : Checkpoint(read), options); });
  };
}

Exporter Open(const std::filesystem::path& path, const ExportOptions& options) {
  const bool has_graph = !options.graph.empty() && !options.no_graph;
  const auto keras_only = {std::pair{"--model-config", !options.model_config.is_null()},
                           {"--keras-backend", !options.keras_backend.empty()}};
  if (IsOnnxFile(path)) {
    RefuseGiven(keras_only, "an ONNX model.");
    RefuseGiven({{"--graph", has_graph},
                 {"--param-names", !options.param_names.empty()},
                 {"--ignore-key", !options.ignore_keys.empty()}},
                "an ONNX model.");
    return [path](const ExportOptions& given, bool) { return torch::StartOnGraph(path, given); };
  }
  if (const torch::FormatEntry* format = keras::IsSeveralFiles(path) ? nullptr : torch::FindFormat(path)) {
    RefuseGiven(keras_only, "a PyTorch checkpoint. Give its model with --graph.");
    return Trying(path, At(path.string(), [&] { return torch::ReadCheckpoint(path, *format, options.ignore_keys); }),
                  torch::Export);
  }
  keras::Checkpoint checkpoint = keras::ReadCheckpoint(path);
  RefuseGiven({{"--schedule", !options.schedule.is_null()},
               {"--steps-per-epoch", options.steps_per_epoch.has_value()},
               {"--clip-global-norm", options.clip_global_norm.has_value()},
               {"--loss-factor", options.loss_factor.has_value()},
               {"--freeze", !options.freeze.empty()},
               {"--train", !options.train.empty()},
               {"--padding-idx", !options.padding_rows.empty()},
               {"--ignore-key", !options.ignore_keys.empty()}},
              "a Keras checkpoint. Put it in the configs of --optimizer or --model-config.");
  return Trying(path, std::move(checkpoint), keras::Export);
}

}  // namespace

Model TrainableModel(const Run& run, std::unique_ptr<Network> network) {
  Model model = BuildRunModel(run, *network);
  network.reset();
  ValidateTraining(model);
  CheckLowers(model);
  return model;
}

Model TrainableModel(Exported exported) { return TrainableModel(exported.run, std::move(exported.network)); }

bool IsOnnxFile(const std::filesystem::path& path) {
  return LooksLikeOnnx(MapIfFile(path).view()) && path.extension() != ".pb" && !torch::FindFormat(path);
}

Exported ExportCheckpoint(const std::filesystem::path& path, const ExportOptions& options) {
  Exported exported = Open(path, options)(options, /*is_last=*/true);
  return At(path.string(), [&] {
    SettleQuestions(options, exported.run);
    return std::move(exported);
  });
}

Reading ReadWhatCanBe(const std::filesystem::path& path, ExportOptions options) {
  const Exporter attempt = Open(path, options);
  const auto again = [&] { return Attempt([&] { return attempt(options, /*is_last=*/false); }); };
  absl::StatusOr<Exported> exported = again();
  Reading reading{.obstacle = exported.status()};
  options.no_graph = true;
  if (!exported.ok()) exported = again();
  reading.optimizer_obstacle = exported.status();
  options.weights_only = true;
  if (!exported.ok()) exported = again();
  reading.exported = OrRefuse(std::move(exported));
  return reading;
}

}  // namespace onnx_resume
