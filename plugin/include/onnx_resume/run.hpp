// A stopped run, and the ways to resume it. Trainer, Export, Predict and Diff need the full library.
#pragma once

#include <filesystem>

#include "onnx_resume/optimizer.hpp"
#include "onnx_resume/tensor.hpp"

namespace onnx_resume::inline v1 {

enum class Dropout : int8_t { kAsBefore = ONNX_RESUME_DROPOUT_AS_BEFORE, kOff = 0, kOn = 1 };

// Its tensors are read-only, and each keeps its memory alive.
struct Answer {
  std::string text;
  Tensors tensors;
};

namespace detail {

template <typename Ask, typename... Arguments>
Result<Answer> AnswerOf(Ask ask, Arguments... arguments) {
  const auto handle = Own(onnx_resume_answer_free, ask, arguments...);
  if (!handle) return handle.status();
  size_t size = 0;
  const char* text = onnx_resume_answer_text(handle->get(), &size);
  Answer answer{{text, size}, {}};
  for (size_t i = 0; i < onnx_resume_answer_tensor_count(handle->get()); ++i) {
    const OnnxResumeTensor* named = onnx_resume_answer_tensor(handle->get(), i);
    if (!named) return Status::Of(ONNX_RESUME_FAILED);
    answer.tensors.emplace(named->name, Tensor(named->tensor, /*is_writable=*/false, *handle));
  }
  return answer;
}

template <typename Ask, typename... Arguments>
Result<std::string> TextOf(Ask ask, Arguments... arguments) {
  Result<Answer> answer = AnswerOf(ask, arguments...);
  return answer ? Result(std::move(answer->text)) : answer.status();
}

}  // namespace detail

// It never changes, so copies share it, and so may threads.
class Run {
 public:
  // From a C function that gives a run through its last argument.
  template <typename Make, typename... Arguments>
  static Result<Run> From(Make make, Arguments... arguments) {
    const auto handle = detail::Own(onnx_resume_run_free, make, arguments...);
    if (!handle) return handle.status();
    const OnnxResumeDescription* description = nullptr;
    if (Status status = Status::Of(onnx_resume_run_describe(handle->get(), &description)); !status) return status;
    return Run(*handle, description);
  }

  static Result<Run> Load(const std::filesystem::path& path) { return From(onnx_resume_run_load, path.c_str()); }
  static Result<Run> FromBytes(std::string_view bytes) {
    return From(onnx_resume_run_from_bytes, bytes.data(), bytes.size());
  }
  // `options` is JSON, as for onnx_resume_run_export.
  static Result<Run> Export(const std::filesystem::path& checkpoint, const std::string& options = "{}") {
    return From(onnx_resume_run_export, checkpoint.c_str(), options.c_str());
  }
  // Without `weights`, all count the same.
  static Result<Run> Merge(std::span<const Run> runs, std::span<const double> weights = {}) {
    if (!weights.empty() && weights.size() != runs.size()) return detail::Invalid("give one weight for each run.");
    std::vector<const OnnxResumeRun*> handles;
    for (const Run& run : runs) handles.push_back(run.get());
    return From(onnx_resume_run_merge, handles.data(), weights.empty() ? nullptr : weights.data(), runs.size());
  }

  const OnnxResumeRun* get() const { return handle_.get(); }
  const OnnxResumeDescription& description() const { return *description_; }
  int64_t step() const { return description_->step; }
  std::span<const OnnxResumeWeight> weights() const { return {description_->weights, description_->weight_count}; }
  // A host that has been adapted to can take these as they are.
  Result<std::vector<Optimizer>> Optimizers() const {
    if (!description_->optimizers_say_all)
      return Status(ONNX_RESUME_UNSUPPORTED, "only the run's graph says what a step does.");
    std::vector<Optimizer> all;
    for (const auto& each : std::span(description_->optimizers, description_->optimizer_count))
      all.push_back(detail::ValueOf(each));
    return all;
  }

  // "learning_rate", "weight_decay" or a number of the rule. An empty `group` is the first.
  Result<double> Value(const std::string& setting, const std::string& group = {}, int64_t steps_ahead = 0) const {
    double value = 0;
    const Status status = Status::Of(onnx_resume_run_value(get(), group.c_str(), setting.c_str(), steps_ahead, &value));
    return status ? Result(value) : status;
  }
  Result<double> LearningRate(const std::string& group = {}, int64_t steps_ahead = 0) const {
    return Value("learning_rate", group, steps_ahead);
  }

  // A weight, "<weight>/<slot>" or a counter.
  Result<Tensor> View(const std::string& name) const {
    const Result<Answer> answer = detail::AnswerOf(onnx_resume_run_view, get(), name.c_str());
    return answer ? Result(answer->tensors.begin()->second) : answer.status();
  }
  Status Read(const std::string& name, const Tensor& destination) const {
    if (!destination.is_writable()) return detail::Invalid("the destination of '" + name + "' is const.");
    DLTensor lent = destination.dlpack();
    return Status::Of(onnx_resume_run_read(get(), name.c_str(), &lent));
  }

  // With copies of these values in place of its own.
  Result<Run> Updated(const Tensors& state) const {
    const auto lent = detail::Lend(state);
    return From(onnx_resume_run_update, get(), lent.data(), lent.size());
  }
  // In the form of the kinds that the host has, as onnx_resume_run_adapt.
  Result<Run> Adapt(const std::vector<Spec>& implemented) const {
    detail::Lender lender;
    return From(onnx_resume_run_adapt, get(), lender.Each(implemented), implemented.size());
  }

  Status Save(const std::filesystem::path& path, bool force = false) const {
    return Status::Of((force ? onnx_resume_run_save_over : onnx_resume_run_save)(get(), path.c_str()));
  }
  Result<std::string> ToBytes() const { return detail::TextOf(onnx_resume_run_to_bytes, get()); }

  // The bytes of one step as an ordinary ONNX model, and its state.
  Result<Answer> Lower(Dropout dropout = Dropout::kAsBefore) const {
    return detail::AnswerOf(onnx_resume_run_lower, get(), static_cast<int>(dropout));
  }
  Result<Answer> LowerWith(const OnnxResumeLowering& lowering) const {
    return detail::AnswerOf(onnx_resume_run_lower_with, get(), &lowering);
  }
  Status SaveLowered(const std::filesystem::path& path, Dropout dropout = Dropout::kAsBefore,
                     bool force = false) const {
    return Status::Of(onnx_resume_run_save_lowered(get(), path.c_str(), static_cast<int>(dropout), force));
  }

  Result<Tensors> Predict(const Tensors& inputs) const {
    const auto lent = detail::Lend(inputs);
    Result<Answer> answer = detail::AnswerOf(onnx_resume_run_predict, get(), lent.data(), lent.size());
    return answer ? Result(std::move(answer->tensors)) : answer.status();
  }
  // What `diff --json` prints.
  Result<std::string> Diff(const Run& other, double tolerance = 0) const {
    return detail::TextOf(onnx_resume_run_diff, get(), other.get(), tolerance);
  }

 private:
  Run(std::shared_ptr<const OnnxResumeRun> handle, const OnnxResumeDescription* description)
      : handle_(std::move(handle)), description_(description) {}

  std::shared_ptr<const OnnxResumeRun> handle_;
  const OnnxResumeDescription* description_;
};

// Steps a copy of a run's state on ONNX Runtime. Copies of a Trainer are the same trainer.
class Trainer {
 public:
  // 0 threads means one for each core.
  static Result<Trainer> Create(const Run& run, int threads = 0, Dropout dropout = Dropout::kAsBefore) {
    auto handle = detail::Own(onnx_resume_trainer_free, onnx_resume_trainer_create, run.get(), threads,
                              static_cast<int>(dropout));
    return handle ? Result(Trainer(*std::move(handle))) : handle.status();
  }
  static Result<Trainer> CreateOn(const Run& run, const OnnxResumeProvider& provider, int threads = 0,
                                  Dropout dropout = Dropout::kAsBefore) {
    auto handle = detail::Own(onnx_resume_trainer_free, onnx_resume_trainer_create_on, run.get(), &provider, threads,
                              static_cast<int>(dropout));
    return handle ? Result(Trainer(*std::move(handle))) : handle.status();
  }
  // Both return JSON.
  Result<std::string> Placement() const { return detail::TextOf(onnx_resume_trainer_placement, handle_.get()); }
  Result<std::string> Evaluate(const Tensors& data, int64_t batch_size) {
    const auto lent = detail::Lend(data);
    return detail::TextOf(onnx_resume_trainer_evaluate, handle_.get(), lent.data(), lent.size(), batch_size);
  }

  // Returns the loss before the update.
  Result<double> Step(const Tensors& batch) {
    const auto lent = detail::Lend(batch);
    double loss = 0;
    const Status status = Status::Of(onnx_resume_trainer_step(handle_.get(), lent.data(), lent.size(), &loss));
    return status ? Result(loss) : status;
  }
  // One update from several batches. `shares` has a factor for each one's loss, or is empty for the source's own.
  Result<double> StepInParts(const std::vector<Tensors>& batches, const std::vector<double>& shares = {}) {
    std::vector<OnnxResumeTensor> all;
    for (const Tensors& batch : batches) {
      const auto lent = detail::Lend(batch);
      all.insert(all.end(), lent.begin(), lent.end());
    }
    double loss = 0;
    const size_t parts = shares.empty() || shares.size() == batches.size() ? batches.size() : 0;
    const Status status = Status::Of(onnx_resume_trainer_step_in_parts(
        handle_.get(), all.data(), all.size(), parts, shares.empty() ? nullptr : shares.data(), &loss));
    return status ? Result(loss) : status;
  }
  Result<Run> Snapshot() const { return Run::From(onnx_resume_trainer_snapshot, handle_.get()); }

 private:
  explicit Trainer(std::shared_ptr<OnnxResumeTrainer> handle) : handle_(std::move(handle)) {}

  std::shared_ptr<OnnxResumeTrainer> handle_;
};

// As the command `convert`. Returns JSON with `config` and `differences`.
inline Result<std::string> Convert(const std::string& config, const std::string& dialect, bool approximate = false) {
  return detail::TextOf(onnx_resume_convert, config.c_str(), dialect.c_str(), static_cast<int>(approximate));
}

}  // namespace onnx_resume::inline v1
