#include <absl/strings/str_format.h>

#include <chrono>
#include <cmath>
#include <indicators/progress_bar.hpp>
#include <iostream>
#include <thread>

#include "base/platform/output_file.h"
#include "base/platform/system.h"
#include "base/refusal.h"
#include "converters/torch/import.h"
#include "onnx_ext/graph/noise.h"
#include "onnx_ext/run/manifest.h"
#include "onnx_ext/run/run_file.h"
#include "plugin/command/commands.h"
#include "plugin/command/terminal.h"
#include "plugin/trainer/batch_order.h"
#include "plugin/trainer/dataset.h"
#include "plugin/trainer/trainer.h"

namespace onnx_resume::command {
namespace {

constexpr const char* kPositionKey = "onnx_resume.data_position";

// A bar on standard error, if that is a terminal.
class Progress {
 public:
  explicit Progress(int64_t total) : total_(total) {}

  void Show(int64_t done, int64_t step, double loss) {
    const auto now = std::chrono::steady_clock::now();
    if (!on_terminal_ || (done < total_ && now - shown_ < std::chrono::milliseconds(100))) return;
    shown_ = now;
    open_ = done < total_;
    bar_.set_option(indicators::option::PostfixText(absl::StrFormat("step %d  loss %.5g", step, loss)));
    bar_.set_progress(100 * done / total_);
  }

  ~Progress() {
    if (open_) std::cerr << '\n';
  }

 private:
  int64_t total_;
  bool on_terminal_ = platform::ErrorsGoToTerminal();
  bool open_ = false;
  std::chrono::steady_clock::time_point shown_;
  indicators::ProgressBar bar_{indicators::option::BarWidth(24), indicators::option::ShowPercentage(true),
                               indicators::option::ShowRemainingTime(true), indicators::option::Stream(std::cerr)};
};

// The seed that was asked for, which the run then keeps; or else the one that it has.
int64_t TakeSeed(const TrainArguments& arguments, const Json& position, Model& model) {
  const auto initializers = InitializersOf(model);
  Tensor* stored = initializers.contains(kSeedName) ? initializers.at(kSeedName) : nullptr;
  if (arguments.seed && stored) *stored = Tensor::FromInts({}, Ints{*arguments.seed});
  if (stored && stored->count() == 1) return stored->ToInts()[0];
  return arguments.seed.value_or(Member(position, "seed").is_number_integer() ? position["seed"].get<int64_t>() : 0);
}

class Loop {
 public:
  Loop(const TrainArguments& arguments, Trainer& trainer, const Dataset& data, BatchOrder order, int64_t first_step)
      : arguments_(arguments), trainer_(trainer), data_(data), order_(std::move(order)), first_step_(first_step) {}

  void Run() {
    const int64_t by_epochs = arguments_.epochs.value_or(1) * order_.batches_per_epoch();
    const int64_t total = !arguments_.steps   ? by_epochs
                          : arguments_.epochs ? std::min(*arguments_.steps, by_epochs)
                                              : *arguments_.steps;
    if (order_.batch_in_epoch() > 0)
      Note(absl::StrCat("the data goes on at batch ", order_.batch_in_epoch() + 1, " of ", order_.batches_per_epoch()));
    platform::WatchForStop();
    const absl::Status stopped = TakeSteps(total);
    if (done_ == 0) OrRefuse(stopped);

    Save();
    if (done_ < total && stopped.ok()) Note("interrupted");
    Say(absl::StrCat("trained ", done_, " steps", done_ > 0 ? absl::StrCat(", last loss ", loss_) : "", "; wrote ",
                     arguments_.output, " at step ", first_step_ + done_));
    OrRefuse(stopped);
  }

 private:
  // Returns why a step could not be taken, since the steps before it are still to be saved.
  absl::Status TakeSteps(int64_t total) {
    Progress progress(total);
    while (done_ < total && !platform::StopIsRequested()) {
      const int64_t step = first_step_ + done_ + 1;
      const auto result = Catching([&] { return trainer_.Step(data_.Batch(order_.Rows())); });
      if (!result.ok() && !IsAboutInput(result.status())) return result.status();
      if (!result.ok()) {
        return Invalid("step ", step, " failed on its batch. Check that the labels and ids in ", arguments_.data,
                       " are in range and that its arrays fit each other. The cause: ", result.status().message());
      }
      if (!result->refusal.ok()) return Invalid("at step ", step, " ", result->refusal.message());
      ++done_;
      order_.Advance();
      loss_ = result->loss;
      if (!arguments_.log.empty()) {
        absl::StrAppendFormat(&log_, "%d,%.9g,%s\n", step, loss_,
                              std::isnan(result->rate) ? "" : absl::StrFormat("%.9g", result->rate));
      }
      progress.Show(done_, step, loss_);
      if (arguments_.save_every > 0 && done_ % arguments_.save_every == 0 && done_ < total) Save();
    }
    return absl::OkStatus();
  }

  void Save() const {
    Model model = trainer_.model();
    model.metadata[kPositionKey] = DumpJson(order_.Position());
    SaveRun(model, arguments_.output);
    // The log follows the run, so it never shows a step that was lost.
    if (!arguments_.log.empty()) WriteFile(arguments_.log, log_);
  }

  const TrainArguments& arguments_;
  Trainer& trainer_;
  const Dataset& data_;
  BatchOrder order_;
  int64_t first_step_;
  int64_t done_ = 0;
  double loss_ = 0;
  std::string log_ = "step,loss,learning_rate\n";
};

}  // namespace

void Train(const TrainArguments& arguments) {
  CheckDistinct(arguments.output, {arguments.data});
  CheckDistinct(arguments.log, {arguments.run, arguments.data, arguments.output});
  Model model = LoadVerified(arguments.run);
  const Run run = DescribeFile(arguments.run, model);
  if (!arguments.hold_rate && !torch::PlateauState(run).is_null()) {
    Refuse(Invalid(arguments.run,
                   " is under ReduceLROnPlateau, which needs metrics that `train` does not have. Add --hold-rate to "
                   "keep the present learning rate; or go on in PyTorch."));
  }
  const Json position =
      model.metadata.contains(kPositionKey)
          ? At(arguments.run + ": its place in the data", [&] { return ParseJson(model.metadata[kPositionKey]); })
          : Json();
  const int64_t seed = TakeSeed(arguments, position, model);
  // A foreign graph may have no counter, and then only our own note tells the step.
  const bool uncounted =
      run.step == 0 && !model.metadata.contains(kManifestKey) && Member(position, "step").is_number_integer();
  const int64_t step = uncounted ? position["step"].get<int64_t>() : run.step;

  const int threads =
      arguments.threads > 0 ? arguments.threads : static_cast<int>(std::max(std::thread::hardware_concurrency(), 1U));
  const auto trainer =
      At(arguments.run, [&] { return Trainer::Create(std::move(model), {!arguments.no_dropout, threads}); });
  const Dataset data =
      Dataset::Open(arguments.data, trainer->data_inputs(), trainer->model_input_count(), arguments.batch_size);

  // Find out now, and not after the work, whether the results can be written.
  OutputFile::Create(arguments.output);
  if (!arguments.log.empty()) OutputFile::Create(arguments.log);
  const BatchOrder order({data.Checksum(), data.rows(), arguments.batch_size, !arguments.no_shuffle, seed}, step,
                         position);
  return Loop(arguments, *trainer, data, order, step).Run();
}

}  // namespace onnx_resume::command
