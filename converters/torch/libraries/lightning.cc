// Lightning's .ckpt files.
#include "converters/torch/libraries/libraries.h"

namespace onnx_resume::torch {
namespace {

// A callback's name has its arguments, which --ignore-key does not take.
void AskOnCallback(const std::string& name, Conventions& conventions) {
  const std::string path = "callbacks." + name.substr(0, name.find('{'));
  if (conventions.is_left_out("callbacks") || conventions.is_left_out(path)) return;
  for (const char* watching : {"Checkpoint", "EarlyStopping", "Timer", "ProgressBar", "SpikeDetection"}) {
    if (path.ends_with(watching)) return;
  }
  // What these keep is beside the weights, and is asked about there.
  if (path == "callbacks.WeightAveraging" || path == "callbacks.EMAWeightAveraging") return;
  conventions.checkpoint.questions.push_back(
      {"Lightning's " + path + " may change the training, and a run cannot follow it. May it be left out?",
       "ignore-key",
       {path}});
}

// At its end, `fit` puts the average in place of the trained weights.
bool HasOnlyAverage(const Pickled& root) {
  const auto& trained = root["current_model_state"].entries;
  const auto& average = root["state_dict"].entries;
  const auto& count = root["averaging_state"]["n_averaged"].tensor;
  return count && count->count() == 1 && count->Item() > 1 &&
         std::ranges::equal(trained, average, [](const auto& a, const auto& b) {
           const auto& [x, y] = std::pair(a.second->tensor, b.second->tensor);
           return x && y && x->Glimpse() == y->Glimpse() && x->Checksum() == y->Checksum();
         });
}

void TakeProgress(const Pickled& root, Checkpoint& checkpoint) {
  const Pickled& progress = root["loops"]["fit_loop"]["epoch_loop.batch_progress"];
  const int64_t total = progress["total"]["processed"].integer;
  const int64_t current = progress["current"]["processed"].integer;
  const int64_t updates = root["global_step"].integer;
  const int64_t epoch = root["epoch"].integer;
  if (total > updates)
    checkpoint.evidence.emplace_back(
        "Lightning accumulated gradients. A step here is one update, so give it the rows of all its batches at once.");
  const int64_t length = epoch > 0 && total > current             ? (total - current) / epoch
                         : progress["is_last_batch"].integer != 0 ? current
                                                                  : 0;
  if (total == updates && length > 0) checkpoint.steps_per_epoch = length;
  const int64_t accumulated = updates > 0 ? (total + updates - 1) / updates : 1;
  checkpoint.loop = {{"lightning", {{"batches_per_epoch", length}, {"accumulated", accumulated}}}};
}

}  // namespace

void TakeLightning(const Pickled& root, Conventions& conventions) {
  const Pickled& version = root["pytorch-lightning_version"];
  if (version.is(Pickled::Kind::kNone)) return;
  Checkpoint& checkpoint = conventions.checkpoint;
  checkpoint.written_by = absl::StrCat("Lightning ", version.text);
  checkpoint.is_lightning = true;
  conventions.understood = {"callbacks", "loops", "hyper_parameters", "datamodule_hyper_parameters", "averaging_state"};
  CopyBudget budget;
  for (const auto& [name, state] : root["callbacks"].entries) {
    budget.Take(name->text);
    AskOnCallback(name->KeyText(), conventions);
  }
  TakeProgress(root, checkpoint);
  if (root["current_model_state"].is(Pickled::Kind::kNone)) return;
  conventions.trained = "current_model_state";
  conventions.average = "state_dict";
  if (HasOnlyAverage(root)) checkpoint.only_average = conventions.average;
}

}  // namespace onnx_resume::torch
