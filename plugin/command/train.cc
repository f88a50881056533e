#include <future>

#include "base/folder.h"
#include "base/platform/output_file.h"
#include "base/platform/process.h"
#include "base/refusal.h"
#include "converters/torch/stock_layout.h"
#include "onnx_ext/graph/noise.h"
#include "onnx_ext/run/manifest.h"
#include "onnx_ext/run/run_file.h"
#include "onnx_ext/run/state.h"
#include "onnx_ext/run/trained.h"
#include "plugin/command/evaluation.h"
#include "plugin/command/progress.h"
#include "plugin/command/step_log.h"
#include "plugin/command/terminal.h"
#include "plugin/trainer/batch_order.h"
#include "plugin/trainer/dataset.h"
#include "plugin/trainer/trainer.h"

namespace onnx_resume::command {
namespace {

// The seed that was asked for, which the run then keeps; or else the one that it has.
int64_t TakeSeed(const TrainArguments& arguments, const Json& position, Model& model) {
  const auto initializers = InitializersOf(model);
  Tensor* stored = initializers.contains(kSeedName) ? initializers.at(kSeedName) : nullptr;
  if (arguments.seed && stored) *stored = Tensor::FromInts({}, Ints{*arguments.seed});
  if (stored && stored->count() == 1) return stored->ToInts()[0];
  return arguments.seed.value_or(Member(position, "seed").is_number_integer() ? position["seed"].get<int64_t>() : 0);
}

struct Validation {
  Evaluator evaluator;
  Dataset data;
};

class Loop {
 public:
  Loop(const TrainArguments& arguments, Trainer& trainer, const Dataset& data, Validation* validation, BatchOrder order,
       StepLog log, int64_t first_step)
      : arguments_(arguments),
        trainer_(trainer),
        data_(data),
        validation_(validation),
        order_(std::move(order)),
        log_(std::move(log)),
        first_step_(first_step) {}

  // The signal that has stopped it early, or 0.
  int Run() {
    const int64_t by_epochs = arguments_.epochs.value_or(1) * order_.batches_per_epoch();
    const int64_t total = !arguments_.steps   ? by_epochs
                          : arguments_.epochs ? std::min(*arguments_.steps, by_epochs)
                                              : *arguments_.steps;
    // Data that cannot be evaluated shows now, and not after an epoch.
    if (validation_) Validate();
    platform::WatchForStop();
    // Whatever ends the steps, those before it are still to be saved.
    absl::Status stopped = Catching([&] { TakeSteps(total); });
    stopped.Update(Catching([&] { FinishSave(); }));
    if (done_ == 0) OrRefuse(stopped);

    std::filesystem::path output = arguments_.output;
    if (const std::optional<std::string> divergence = DivergenceAtSave()) {
      output.replace_extension(".diverged" + output.extension().string());
      if (!arguments_.force) RequireSameKind(output, OutputKind::kRun, kForce);
      stopped = Invalid(stopped.message(), stopped.ok() ? "" : "\n  ", *divergence, " So ", arguments_.output,
                        " stays as it was. Resume from it with a lower learning rate, or without the outliers.");
    }
    const std::string written = Save(DueModel(), output);
    if (done_ < total && stopped.ok()) Note("interrupted");
    Say(absl::StrCat("trained ", done_, " steps", done_ > 0 ? absl::StrCat(", last loss ", loss_) : "", "; wrote ",
                     written, " at step ", first_step_ + done_));
    OrRefuse(stopped);
    return done_ < total ? platform::StopSignal() : 0;
  }

 private:
  void TakeSteps(int64_t total) {
    Progress progress(total);
    bool save_is_due = false;
    while (done_ < total && platform::StopSignal() == 0 && TakeStep()) {
      progress.Show(done_, first_step_ + done_, loss_);
      const int64_t every = arguments_.validate_every;
      const bool is_due = every > 0 ? (first_step_ + done_) % every == 0 : order_.batch_in_epoch() == 0;
      if (validation_ && (is_due || done_ == total)) {
        progress.EndLine();
        const auto metrics = Catching([&] { return Validate(); });
        if (!absl::IsCancelled(metrics.status())) log_.AddToLast(OrRefuse(metrics));
      }
      if (saving_.valid() && saving_.wait_for(std::chrono::seconds(0)) != std::future_status::timeout) FinishSave();
      save_is_due |= arguments_.save_every > 0 && done_ % arguments_.save_every == 0;
      // Skipped steps may yet be undone.
      if (!save_is_due || done_ == total || trainer_.skipped_in_a_row() > 0) continue;
      save_is_due = false;
      FinishSave();
      const std::optional<std::string> divergence = DivergenceAtSave();
      divergence ? Note(absl::StrCat("step ", first_step_ + done_, " is not saved: ", *divergence)) : StartSave();
    }
    if (done_ > 1 && trainer_.skipped_in_a_row() == done_ && !trainer_.scale_may_be_too_large())
      Fail(trainer_.UndoSkippedSteps());
  }

  Evaluator::Metrics Validate() {
    Evaluator::Metrics metrics = At(arguments_.validation_data, [&] {
      return validation_->evaluator.Evaluate(trainer_.model(), validation_->data, arguments_.batch_size);
    });
    Say(absl::StrCat("validation at step ", first_step_ + done_, ": ", MetricsAsText(metrics)));
    return metrics;
  }

  // False if a signal has interrupted it.
  bool TakeStep() {
    const int64_t step = first_step_ + done_ + 1;
    const auto result = Catching([&] { return trainer_.Step(data_.Batch(order_.Rows())); });
    if (absl::IsCancelled(result.status())) return false;
    if (absl::IsResourceExhausted(result.status()))
      Refuse(absl::ResourceExhaustedError(absl::StrCat("step ", step, " ran out of memory. Lower --batch-size.")));
    if (!result.ok() && (!IsAboutInput(result.status()) || absl::IsUnimplemented(result.status())))
      Refuse(result.status());
    if (!result.ok()) {
      Refuse(Invalid("step ", step, " failed on its batch. Check that the labels and ids in ", arguments_.data,
                     " are in range and that its arrays fit each other. The cause: ", result.status().message()));
    }
    if (!result->refusal.ok()) Fail(*result);
    ++done_;
    order_.Advance();
    log_.Add(step, result->loss, result->rate);
    if (std::isfinite(result->loss) || done_ == 1) loss_ = result->loss;
    return true;
  }

  [[noreturn]] void Fail(const Trainer::StepResult& result) {
    done_ -= result.undone;
    order_.GoBack(result.undone);
    log_.DropLast(result.undone);
    Refuse(Invalid("at step ", first_step_ + done_ + 1, " ", result.refusal.message()));
  }

  // It matters only if the save would replace a file.
  std::optional<std::string> DivergenceAtSave() const {
    if (!IsFile(arguments_.output)) return std::nullopt;
    const auto divergence = Catching([&] { return trainer_.Divergence(); });
    if (absl::IsCancelled(divergence.status())) return DivergenceAtSave();
    // Without the memory to find out, the steps are still worth saving.
    return absl::IsResourceExhausted(divergence.status()) ? std::nullopt : OrRefuse(divergence);
  }

  Model DueModel() {
    Model model = trainer_.model();
    model.metadata[kPositionKey] = DumpJson(order_.Position());
    log_.MakeDue();
    return model;
  }

  std::string Save(const Model& model, const std::filesystem::path& output) {
    std::string written;
    log_.SaveAfter([&] { written = SaveRun(model, output); });
    return written;
  }

  // Training waits only for a copy of the state, if there is the memory for one.
  void StartSave() {
    const Model model = DueModel();
    absl::StatusOr<Model> copy = Catching([&] { return WithOwnMemory(model); });
    if (!copy.ok()) return static_cast<void>(Save(model, arguments_.output));
    saving_ = std::async([this, own = *std::move(copy)] { Save(own, arguments_.output); });
  }

  void FinishSave() {
    if (saving_.valid()) saving_.get();
  }

  const TrainArguments& arguments_;
  Trainer& trainer_;
  const Dataset& data_;
  Validation* validation_;
  BatchOrder order_;
  StepLog log_;
  int64_t first_step_;
  int64_t done_ = 0;
  double loss_ = 0;
  std::future<void> saving_;
};

}  // namespace

int Train(const TrainArguments& arguments) {
  CheckDistinct(arguments.output, {arguments.data, arguments.validation_data});
  CheckDistinct(arguments.log, {arguments.run, arguments.data, arguments.validation_data, arguments.output});
  Model model = LoadVerified(arguments.run);
  const Run run = DescribeFile(arguments.run, model);
  if (!arguments.hold_rate && !torch::PlateauState(run).is_null()) {
    Refuse(Invalid(arguments.run,
                   " is under ReduceLROnPlateau, which needs metrics that `train` does not have. Add --hold-rate to "
                   "keep the current learning rate; or resume in PyTorch."));
  }
  const Json position =
      model.metadata.contains(kPositionKey)
          ? At(arguments.run + ": its place in the data", [&] { return ParseJson(model.metadata[kPositionKey]); })
          : Json();
  const int64_t seed = TakeSeed(arguments, position, model);
  const int64_t step = run.step;
  if (!model.metadata.contains(kManifestKey)) {
    for (const std::string& assumption : run.assumptions) Note(assumption);
  }

  const bool was_trained = WasTrained(model.metadata);
  const bool dropout = DropoutFor(model, arguments.dropout);
  const int threads = arguments.threads > 0 ? arguments.threads : platform::CoreCount();
  const DataFiles files = ReadDataFiles(arguments.data);
  Trainer::Options options{.dropout = dropout,
                           .threads = threads,
                           .fed = OverriddenBy(files, model),
                           .provider = ProviderOf(arguments.provider)};
  options.shapes = SizesFor(options.provider, files, model);
  const auto trainer = At(arguments.run, [&] { return Trainer::Create(std::move(model), options); });
  if (trainer->threads() < threads)
    Note(absl::StrCat("the limits on memory or processes leave room for ", trainer->threads(), " of ", threads,
                      " threads"));
  if (!options.provider.IsDefault()) Note(trainer->placement().Text());
  const Dataset data = At(arguments.data, [&] {
    return Dataset::Open(files, trainer->data_inputs(), trainer->model_input_count(), arguments.batch_size);
  });
  std::unique_ptr<Validation> validation;
  if (!arguments.validation_data.empty()) {
    const DataFiles held_out = ReadDataFiles(arguments.validation_data);
    Evaluator evaluator =
        At(arguments.run, [&] { return EvaluatorFor(trainer->graphs(), held_out, threads, options.provider); });
    Dataset rows = At(arguments.validation_data, [&] { return evaluator.Open(held_out, arguments.batch_size); });
    validation = std::make_unique<Validation>(std::move(evaluator), std::move(rows));
  }

  // Find out now, and not after the work, whether the results can be written.
  OutputFile::Create(arguments.output);
  if (!arguments.log.empty()) OutputFile::Create(arguments.log);
  BatchOrder order({data.Checksum(), data.rows(), arguments.batch_size, !arguments.no_shuffle, seed}, step);
  if (const std::string change = order.GoOnFrom(position, [&] { return data.StoredChecksum(); }); !change.empty()) {
    Note("a new epoch starts, since " + change);
  } else if (order.batch_in_epoch() > 0) {
    Note(absl::StrCat("resuming the data at batch ", order.batch_in_epoch() + 1, " of ", order.batches_per_epoch()));
  }
  StepLog log(arguments.log, step, was_trained, validation ? validation->evaluator.metric_names() : Strings());
  return Loop(arguments, *trainer, data, validation.get(), std::move(order), std::move(log), step).Run();
}

}  // namespace onnx_resume::command
