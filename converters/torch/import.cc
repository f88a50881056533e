#include "converters/torch/import.h"

#include <absl/strings/str_join.h>

#include "base/refusal.h"
#include "converters/torch/job_checkpoints.h"
#include "converters/torch/optimizer/schedulers.h"
#include "converters/torch/state_dicts.h"
#include "converters/torch/stock_layout.h"

namespace onnx_resume::torch {
namespace {

void WriteCheckpoint(const Run& run, const Json& layout, SaveWriter& out) {
  out.Text("model");
  WriteWeights(run, layout.at("names"), out);
  if (const std::optional<Run> averaged = Averaged(run)) {
    out.Text("model_ema");
    WriteWeights(*averaged, layout.at("names"), out);
  }
  const Json& optimizers = layout.at("optimizers");
  const auto write_optimizers = [&] {
    for (const Json& optimizer : optimizers) WriteOptimizer(run, optimizer, out);
  };
  out.Text(optimizers.size() == 1 ? "optimizer" : "optimizers");
  optimizers.size() == 1 ? write_optimizers() : out.List(write_optimizers);
  Json rest = {{"step", run.step}};
  if (const Json schedulers = SchedulerStates(layout); !schedulers.empty())
    rest[schedulers.size() == 1 ? "scheduler" : "schedulers"] = schedulers.size() == 1 ? schedulers[0] : schedulers;
  if (run.loss_scale) rest["scaler"] = ScalerState(*run.loss_scale);
  out.Entries(rest);
}

int64_t PeriodOf(const Run& run) {
  const std::vector<Group>& groups = run.optimizers.at(0).groups;
  return groups.empty() || groups[0].rate.schedules.empty() ? 1 : groups[0].clock.period;
}

// A checkpoint cannot make the loop do these, so its user must say that it will.
void RequireOfLoop(const Run& run, const Loop& loop) {
  Strings duties;
  for (const Optimizer& optimizer : run.optimizers) {
    for (const Spec& step : loop.clips ? std::vector<Spec>() : optimizer.steps) {
      if (step.kind == "ema") continue;
      duties.push_back(absl::StrCat("call ", step.kind == "clip_value" ? "clip_grad_value_" : "clip_grad_norm_",
                                    step.kind == "clip_norm" ? " on each weight" : "", " with ", step.Number("limit"),
                                    "   --loop-clips"));
    }
  }
  // At an epoch's end, the file is what the run's own loop would have saved. Within one, that loop would step too late.
  const int64_t period = PeriodOf(run);
  if (loop.steps_per_epoch ? loop.steps_per_epoch != period : run.step % period != 0) {
    duties.push_back(absl::StrCat("step the scheduler after ", period - run.step % period,
                                  " more updates, and then once in ", period, "   --steps-per-epoch ", period));
  }
  if (duties.empty()) return;
  Refuse(Invalid("a checkpoint cannot hold all that this run does. Say that your loop will:\n    ",
                 absl::StrJoin(duties, "\n    "),
                 "\n  Or use onnx_resume.load(path).to_torch(), which does it for you."));
}

// A library's schedule is written as a LambdaLR, which moves only the learning rate.
void RequireStockMomentum(const Run& run, const Json& layout) {
  const auto moves_momentum = [](const Group& group) { return !group.scheduled_settings.empty(); };
  const Json& schedulers = layout.at("optimizers").at(0).at("schedulers");
  if (layout["optimizers"].size() == 1 && schedulers.size() == 1 && schedulers[0].contains("lr_lambdas") &&
      std::ranges::any_of(run.optimizers.at(0).groups, moves_momentum)) {
    Refuse(
        Unsupported("its momentum follows a schedule that none of torch's schedulers has. Resume with "
                    "onnx_resume.load(path).to_torch()."));
  }
}

Strings NotesFor(const Run& run, const Json& layout) {
  Strings notes;
  for (const Json& optimizer : layout["optimizers"]) {
    notes.push_back(absl::StrCat("optimizer     ", TextMember(optimizer, "class"), " with ",
                                 optimizer["param_groups"].size(), " group(s)"));
    for (const Json& state : optimizer["schedulers"]) {
      const SchedulerClass* type = RecognizeScheduler(state);
      notes.push_back(absl::StrCat("scheduler     ",
                                   type ? type->name : "LambdaLR, whose function must give the source's schedule"));
    }
  }
  if (const int64_t period = PeriodOf(run); period > 1)
    notes.push_back(absl::StrCat("epoch         ", run.step % period, " of its ", period, " batches are done"));
  for (const Spec& step : run.optimizers.at(0).steps) {
    if (step.kind == "ema")
      notes.push_back(absl::StrCat("average       moves after each update, with the decay ", step.Number("momentum")));
  }
  if (run.source.layout.is_null())
    notes.emplace_back(
        "model         has the run's own names and layouts; onnx_resume.load(path).to_torch(module) maps them to a "
        "module's");
  return notes;
}

}  // namespace

Strings Import(const Run& run, std::string_view target, const std::filesystem::path& path, Loop loop) {
  if (target != "torch" && run.source.layout.is_null()) {
    Refuse(Unsupported("the run is not from PyTorch, so its weights lack your model's names. Fill your model and ",
                       "optimizer with onnx_resume.load(path).to_torch(model, optimizer=optimizer)."));
  }
  Run converted = run;
  const Json layout = StockLayout(converted);
  RequireStockMomentum(run, layout);
  Strings notes = NotesFor(run, layout);
  // The job that the run came from clips as it did then.
  const bool goes_back = run.source.loop.contains(target);
  loop.clips |= goes_back && !run.source.settings_edited;
  const std::optional<int64_t> epoch_length = loop.steps_per_epoch;
  // These two count the updates of an epoch from the checkpoint on.
  if (target != "torch") loop.steps_per_epoch = PeriodOf(run);
  RequireOfLoop(run, loop);
  if (target == "trainer") {
    if (PeriodOf(run) > 1)
      Refuse(Unsupported("the run steps its scheduler once in an epoch, and the Trainer does so after each update."));
    if (Averaged(run)) Refuse(Unsupported("the Trainer has no place for the run's average. Use --to torch."));
    WriteTrainerFolder(run, layout, path);
    if (!goes_back) {
      notes.emplace_back(
          "trainer       needs the same optimizer and schedule, and max_grad_norm=0 unless the run clips");
      notes.emplace_back("intervals     are 500 steps, unless trainer_state.json gets logging_steps or save_steps");
    }
  } else if (target == "lightning") {
    WriteLightningCheckpoint(run, layout, epoch_length, PeriodOf(run), path);
  } else {
    SaveWriter out;
    out.Dict([&] { WriteCheckpoint(converted, layout, out); });
    out.Save(path);
  }
  return notes;
}

}  // namespace onnx_resume::torch
