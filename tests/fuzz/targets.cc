#include "tests/fuzz/targets.h"

#include <absl/strings/str_split.h>
#include <unistd.h>

#include <fstream>

#include "base/refusal.h"
#include "converters/containers/npz.h"
#include "converters/containers/safetensors.h"
#include "converters/convert.h"
#include "converters/keras/import/upgrade.h"
#include "converters/keras/model/network.h"
#include "converters/optax/state.h"
#include "converters/sources.h"
#include "converters/torch/hooked.h"
#include "converters/torch/stock_layout.h"
#include "onnx_ext/lower/host_programs.h"
#include "onnx_ext/lower/lower.h"
#include "onnx_ext/proto/model_file.h"
#include "onnx_ext/run/manifest.h"
#include "onnx_ext/run/run_file.h"
#include "optimizers/schedules.h"

namespace onnx_resume::testing {
namespace {

namespace fs = std::filesystem;

// Separates the files of an input that is a folder.
constexpr std::string_view kNextFile = "\n--next file--\n";

struct Scratch {
  Scratch() { fs::create_directories(path); }
  Scratch(const Scratch&) = delete;
  ~Scratch() { fs::remove_all(path); }

  fs::path path = fs::temp_directory_path() / absl::StrCat("onnx-resume-fuzz-", getpid());
};

// Returns their folder.
fs::path WriteFiles(std::string_view input, const std::string& folder, const Strings& names) {
  static const Scratch scratch;
  std::vector<std::string_view> parts =
      absl::StrSplit(input, absl::MaxSplits(kNextFile, static_cast<int>(names.size()) - 1));
  parts.resize(names.size());
  for (size_t i = 0; i < names.size(); ++i) {
    const fs::path path = scratch.path / folder / names[i];
    fs::create_directories(path.parent_path());
    fs::remove(path);
    std::ofstream(path, std::ios::binary) << parts[i];
  }
  return scratch.path / folder;
}

// A tensor may rightly be far larger than its file.
void Read(const Tensor& tensor) {
  if (tensor.count() <= 100'000) tensor.Cast(DType::kFloat32).Checksum();
}

void ReadAll(const Run& run) {
  for (const Parameter& parameter : run.parameters) Read(parameter.value);
  for (const NamedTensor& state : OptimizerState(run)) Read(state.tensor);
  for (const Optimizer& optimizer : run.optimizers) {
    for (const Group& group : optimizer.groups) ValueAt(group.rate, ScheduleCount(run, optimizer, group));
  }
  DumpJson(RunToJson(run));
}

void Checkpoint(const fs::path& path) {
  ReadAll(ExportCheckpoint(path, {{"plain_loop", true}, {"no_graph", true}}).run);
}

void Pickle(std::string_view input) { Checkpoint(WriteFiles(input, "pickle", {"file"}) / "file"); }
void Shards(std::string_view input) {
  Checkpoint(WriteFiles(input, "shards", {".metadata", "__0_0.distcp", "__1_0.distcp"}));
}

void Bundle(std::string_view input) {
  Checkpoint(WriteFiles(
      input, "bundle",
      {"variables/variables.index", "variables/variables.data-00000-of-00001", "keras_metadata.pb", "saved_model.pb"}));
}

void Saver(std::string_view input) {
  const fs::path folder = WriteFiles(input, "saver", {"m.meta", "m.index", "m.data-00000-of-00001"});
  ReadAll(ExportCheckpoint(folder / "m", {{"plain_loop", true}}).run);
}

void Artifacts(std::string_view input) {
  const fs::path folder =
      WriteFiles(input, "artifacts", {"checkpoint", "optimizer_model.onnx", "eval_model.onnx", "training_model.onnx"});
  ReadAll(ExportCheckpoint(folder, {{"plain_loop", true}}).run);
}

void DeepSpeed(std::string_view input) {
  Checkpoint(WriteFiles(input, "deepspeed",
                        {"zero_pp_rank_0_mp_rank_00_optim_states.pt", "zero_pp_rank_1_mp_rank_00_optim_states.pt",
                         "mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt",
                         "zero_pp_rank_1_mp_rank_00_model_states.pt"}));
}

void Msgpack(std::string_view input) {
  const Json options = {{"plain_loop", true}, {"optimizer", "adam:learning_rate=0.1"}};
  ReadAll(ExportCheckpoint(WriteFiles(input, "msgpack", {"file"}) / "file", options).run);
}

void Npz(std::string_view input) {
  for (const auto& [name, array] : ReadNpz(WriteFiles(input, "npz", {"file"}) / "file")) Read(OrRefuse(array));
}

void SafetensorsFile(std::string_view input) {
  for (const auto& [name, tensor] : ReadSafetensors(Bytes::Borrow(input)).tensors) Read(tensor);
}

// An outline is a manifest with the shapes of its tensors.
void Manifest(std::string_view input) {
  const Run run = RunFromOutline(ParseJson(input));
  ReadAll(run);
  std::vector<NamedTensor> tensors;
  Attempt([&] { torch::KeptOptimizers(run); }).IgnoreError();
  Attempt([&] { torch::HookedPlan(run); }).IgnoreError();
  Attempt([&] { optax::StockPlan(run); }).IgnoreError();
  UpdateProgram(run, /*rates_are_given=*/false, tensors);
}

void OptimizerConfig(const Json& config) {
  absl::Status status = absl::OkStatus();
  for (const ConfigDialect& dialect : ConfigDialects()) {
    const auto converted = Attempt([&] { return ConvertConfig(config, dialect.name, /*approximate=*/true); });
    if (converted.ok())
      return Attempt([&] { ConvertConfig(converted->config, "torch", /*approximate=*/true); }).IgnoreError();
    status = converted.status();
  }
  Refuse(status);
}

void ModelConfig(const Json& config) {
  const auto dialect = keras::Dialect::FromVersion(config.contains("module") ? "3.15.0" : "2.13.1");
  const Json model = keras::Untangle(config);
  const std::vector<keras::WeightSpec> weights = keras::DiscoverWeights(model, dialect);
  Run run;
  for (const keras::WeightSpec& weight : weights) {
    const Tensor zeros =
        Tensor::View(DType::kFloat32, weight.shape, Bytes(std::string(4, '\0')), Ints(weight.shape.size()));
    run.parameters.push_back({absl::StrCat("w", run.parameters.size()), zeros});
  }
  Network network(run.parameters);
  keras::BuildNetwork(model, {"mse"}, dialect, weights, run, network);
  keras::Upgraded(config, dialect);
}

void Configs(std::string_view input) {
  const Json config = ParseJson(input);
  Member(config, "config").contains("layers") ? ModelConfig(config) : OptimizerConfig(config);
}

void Onnx(std::string_view input) {
  const Model model = ReadModel(WriteFiles(input, "onnx", {"file"}) / "file");
  Attempt([&] { ReadAll(DescribeRun(model)); }).IgnoreError();
  ValidateTraining(model);
  LowerStep(model, {});
}

}  // namespace

const std::vector<FuzzTarget>& FuzzTargets() {
  static const std::vector<FuzzTarget> targets = {
      {"pickle", Pickle},
      {"shards", Shards},
      {"deepspeed", DeepSpeed},
      {"agent", Pickle},
      {"bundle", Bundle},
      {"saver", Saver},
      {"artifacts", Artifacts},
      {"msgpack", Msgpack},
      {"npz", Npz},
      {"safetensors", SafetensorsFile},
      {"manifest", Manifest},
      {"configs", Configs},
      {"onnx", Onnx},
  };
  return targets;
}

absl::Status Fuzz(const FuzzTarget& target, std::string_view input) {
  return Catching([&] { target.parse(input); });
}

}  // namespace onnx_resume::testing
