#include "converters/torch/job_checkpoints.h"

#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

#include <algorithm>

#include "base/platform/output_file.h"
#include "base/refusal.h"
#include "converters/torch/state_dicts.h"

namespace onnx_resume::torch {
namespace {

namespace fs = std::filesystem;

constexpr const char* kOwnObjects = " Fill its objects with to_torch(model, optimizer=optimizer, scheduler=scheduler).";

// As PEFT saves them: only the adapter's, and without its name. Null if the model is not wrapped by PEFT.
Json AdapterNames(const Run& run, const Json& names) {
  const std::vector<size_t> trained = TrainedParameters(run);
  Json adapter(names.size(), Json::array());
  const auto is_wrapped = [](const Json& own) { return own.at(0).get<std::string>().starts_with("base_model.model."); };
  if (std::ranges::none_of(names, is_wrapped)) return nullptr;
  for (size_t i = 0; i < names.size(); ++i) {
    for (const std::string name : names[i]) {
      if (!std::ranges::binary_search(trained, i) && !absl::StrContains(name, ".default.")) continue;
      const std::string key = absl::StrReplaceAll(name, {{".modules_to_save.default", ""}, {".default", ""}});
      const std::vector<std::string> parts = absl::StrSplit(key, '.');
      const auto own = std::ranges::find_if(parts, [](const std::string& part) { return part.starts_with("lora_"); });
      if (parts.end() - own > 2 || absl::StrContains(key, "modules_to_save") || parts[0] != "base_model")
        Refuse(Unsupported("the Trainer's file of PEFT's default adapter cannot hold ", name, ".", kOwnObjects));
      adapter[i].push_back(key);
    }
  }
  return adapter;
}

void Save(const fs::path& path, absl::FunctionRef<void(SaveWriter&)> write) {
  SaveWriter out;
  write(out);
  out.Save(path);
}

// The Trainer takes these for weights, and some before ours.
void RemoveWeights(const fs::path& folder) {
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if ((name.starts_with("model") && absl::StrContains(name, ".safetensors")) || name.starts_with("adapter_model.") ||
        name.starts_with("pytorch_model"))
      fs::remove(entry.path());
  }
}

Json Counts(int64_t begun, int64_t done) {
  return {{"ready", begun}, {"started", begun}, {"processed", done}, {"completed", done}};
}

// Of its fit loop, between two batches.
Json LightningProgress(int64_t updates, int64_t batches_per_epoch, int64_t accumulated) {
  const int64_t per_epoch = (batches_per_epoch + accumulated - 1) / accumulated;
  const int64_t epoch = updates / per_epoch;
  const int64_t within = updates % per_epoch;
  const int64_t batches = epoch * batches_per_epoch + within * accumulated;
  const Json epochs = Counts(epoch + (within > 0), epoch);
  const Json steps = {{"total", {{"ready", updates}, {"completed", updates}}},
                      {"current", {{"ready", within}, {"completed", within}}}};
  return {
      {"epoch_progress", {{"total", epochs}, {"current", epochs}}},
      {"epoch_loop.state_dict", {{"_batches_that_stepped", updates}}},
      {"epoch_loop.batch_progress",
       {{"total", Counts(batches, batches)},
        {"current", Counts(within * accumulated, within * accumulated)},
        {"is_last_batch", false}}},
      {"epoch_loop.automatic_optimization.optim_progress", {{"optimizer", {{"step", steps}, {"zero_grad", steps}}}}}};
}

}  // namespace

void WriteTrainerFolder(const Run& run, const Json& layout, const fs::path& folder) {
  const Json schedulers = SchedulerStates(layout);
  if (layout.at("optimizers").size() != 1 || schedulers.size() != 1) {
    Refuse(Unsupported("the Trainer loads one optimizer and one scheduler, and the run has ",
                       layout["optimizers"].size(), " and ", schedulers.size(), ".", kOwnObjects));
  }
  const Json adapter = AdapterNames(run, layout.at("names"));
  Json state = Member(run.source.loop, "trainer");
  state["global_step"] = run.step;
  // It must be a number. A Trainer that would take a guess for its batch size fails on this one.
  state.emplace("train_batch_size", 0);
  // The Trainer's next save expects it. The source's may say that training is to stop.
  state["stateful_callbacks"]["TrainerControl"] = {{"args", Json::object()}, {"attributes", Json::object()}};
  // The Trainer refuses a folder without weights, so a write that is cut short leaves nothing to resume wrongly.
  fs::create_directories(folder);
  RemoveWeights(folder);
  Save(folder / "optimizer.pt", [&](SaveWriter& out) { WriteOptimizer(run, layout["optimizers"][0], out); });
  Save(folder / "scheduler.pt", [&](SaveWriter& out) { out.Value(schedulers[0]); });
  if (const auto& scale = run.loss_scale)
    Save(folder / "scaler.pt", [&](SaveWriter& out) { out.Value(ScalerState(*scale)); });
  OutputFile::WriteWhole(folder / "trainer_state.json", DumpJson(state));
  Save(folder / (adapter.is_null() ? "pytorch_model.bin" : "adapter_model.bin"),
       [&](SaveWriter& out) { WriteWeights(run, adapter.is_null() ? layout["names"] : adapter, out); });
}

void WriteLightningCheckpoint(const Run& run, const Json& layout, std::optional<int64_t> steps_per_epoch,
                              int64_t period, const fs::path& path) {
  const Json& kept = Member(run.source.loop, "lightning");
  const auto count = [&](const char* key, int64_t fallback) {
    return Member(kept, key).is_number_integer() && kept[key] > 0 ? kept[key].get<int64_t>() : fallback;
  };
  const int64_t accumulated = count("accumulated", 1);
  const int64_t batches = steps_per_epoch ? *steps_per_epoch * accumulated
                                          : count("batches_per_epoch", period > 1 ? period * accumulated : 0);
  if (batches <= 0) {
    Refuse(Invalid("Lightning counts epochs, and the run does not know their length. Give the updates in one with ",
                   "--steps-per-epoch."));
  }
  if (layout.at("optimizers").size() != 1)
    Refuse(Unsupported("Lightning counts the steps of several optimizers in its own way.", kOwnObjects));
  const Json progress = LightningProgress(run.step, batches, accumulated);
  Json rest = {{"pytorch-lightning_version", "2.0.0"},
               {"global_step", run.step},
               {"epoch", progress["epoch_progress"]["current"]["processed"]},
               {"lr_schedulers", SchedulerStates(layout)},
               {"loops", {{"fit_loop", progress}}}};
  // Lightning looks for each loop that it runs.
  for (const char* loop : {"validate_loop", "test_loop", "predict_loop"}) rest["loops"][loop] = Json::object();
  if (Averaged(run)) {
    // Without the callback, Lightning would train the average.
    if (kept.is_null())
      Refuse(
          Unsupported("only a job that had Lightning's WeightAveraging can take the run's average. Use --to torch."));
    rest["callbacks"] = Json::object();  // Without the key, no callback is asked to load.
  }
  if (run.loss_scale) rest["MixedPrecision"] = ScalerState(*run.loss_scale);
  Save(path, [&](SaveWriter& out) {
    out.Dict([&] {
      // As its WeightAveraging callback saves them.
      if (const std::optional<Run> averaged = Averaged(run)) {
        out.Text("state_dict");
        WriteWeights(*averaged, layout.at("names"), out);
        out.Text("averaging_state");
        out.Dict([&] {
          out.Text("n_averaged");
          out.Value(Tensor::Scalar(DType::kInt64, static_cast<double>(run.step)));
        });
        out.Text("current_model_state");
      } else {
        out.Text("state_dict");
      }
      WriteWeights(run, layout.at("names"), out);
      out.Text("optimizer_states");
      out.List([&] { WriteOptimizer(run, layout["optimizers"][0], out); });
      out.Entries(rest);
    });
  });
}

}  // namespace onnx_resume::torch
