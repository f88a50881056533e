// One list of a runtime's weights and optimizers, which both saves and restores them.
#pragma once

#include "onnx_resume/run.hpp"

namespace onnx_resume::inline v1 {

// It refers to your objects, which must outlive it, and looks at them anew for each Save, Snapshot and Restore. Those
// also report any mistake in the list. A matrix or a vector may move its elements in between; a view must stay valid.
class Host {
 public:
  // Takes one step of your own optimizers in place, as OnnxResumeUpdate does.
  using Update = std::function<void(int64_t step, const Tensors& tensors)>;

  // `step` is your count of batches.
  explicit Host(int64_t& step) : step_(&step) {}

  // `layout` is as for onnx_resume_builder_set_layout, such as "io" for the matrix of x * W.
  template <typename T>
  Host& Weight(const std::string& name, T&& value, const std::string& layout = {}) {
    last_weight_ = name;
    List(std::forward<T>(value), [=](Builder builder, const DLTensor* tensor) {
      const OnnxResumeStatus status = onnx_resume_builder_add_parameter(builder, name.c_str(), tensor);
      return status != ONNX_RESUME_OK ? status : onnx_resume_builder_set_layout(builder, name.c_str(), layout.c_str());
    });
    return *this;
  }

  // Of the last weight.
  template <typename T>
  Host& Slot(const std::string& slot, T&& value) {
    List(std::forward<T>(value), [slot, weight = last_weight_](Builder builder, const DLTensor* tensor) {
      return onnx_resume_builder_add_slot(builder, weight.c_str(), slot.c_str(), tensor);
    });
    return *this;
  }
  Host& Constraint(const Spec& constraint) {
    return Add([constraint, weight = last_weight_](Builder builder) {
      detail::Lender lender;
      const OnnxResumeSpec lent = lender.Lend(constraint);
      return onnx_resume_builder_set_constraint(builder, weight.c_str(), &lent);
    });
  }
  // The last weight's name in a run to restore, if neither names nor shapes tell.
  Host& InRunAs(const std::string& name) {
    return Add([name, own = last_weight_](Builder builder) {
      return onnx_resume_builder_map(builder, name.c_str(), own.c_str());
    });
  }

  // Or else last, in the feature maps that you flatten for a dense layer.
  Host& ChannelsFirst(bool are_first) {
    return Add([=](Builder builder) { return onnx_resume_builder_set_channels_first(builder, are_first); });
  }

  // List its weights first.
  Host& Optimizer(onnx_resume::Optimizer optimizer) {
    if (optimizer.name.empty())
      optimizer.name = optimizers_ == 0 ? "optimizer" : "optimizer_" + std::to_string(optimizers_);
    last_optimizer_ = optimizer.name;
    ++optimizers_;
    return Add([optimizer](Builder builder) {
      detail::Lender lender;
      const OnnxResumeOptimizer lent = lender.Lend(optimizer);
      return onnx_resume_builder_add_optimizer(builder, &lent);
    });
  }

  // Of the last optimizer as a whole. "count" is an int64_t, for an optimizer whose count is not the step.
  template <typename T>
  Host& State(const std::string& key, T&& value) {
    List(std::forward<T>(value), [key, optimizer = last_optimizer_](Builder builder, const DLTensor* tensor) {
      return onnx_resume_builder_add_state(builder, optimizer.c_str(), key.c_str(), tensor);
    });
    return *this;
  }

  // A restore gives it the run's loss scale, if that has one.
  Host& LossScale(OnnxResumeLossScale& loss_scale) {
    loss_scale_ = &loss_scale;
    return Add([&loss_scale](Builder builder) { return onnx_resume_builder_set_loss_scale(builder, &loss_scale); });
  }

  // An ONNX model whose initializers are the weights, and what the command's --loss takes.
  Host& Graph(const std::filesystem::path& path, const std::string& loss) {
    return Add([=](Builder builder) { return onnx_resume_builder_set_graph(builder, path.c_str(), loss.c_str()); });
  }
  Host& GraphBytes(std::string bytes, const std::string& loss) {
    return Add([bytes = std::move(bytes), loss](Builder builder) {
      return onnx_resume_builder_set_graph_bytes(builder, bytes.data(), bytes.size(), loss.c_str());
    });
  }

  // Each Save and Snapshot first proves that `update` is what the list describes. It needs the full library.
  Host& ProveWith(Update update) {
    prove_ = [update = std::move(update)](Builder builder) mutable {
      return onnx_resume_builder_prove(builder, Call, &update);
    };
    return *this;
  }

  // It writes straight from your memory.
  Status Save(const std::filesystem::path& path, bool force = false) const {
    const Result<Run> run = Borrowed();
    return run ? run->Save(path, force) : run.status();
  }
  // A copy, which stays as it is while you train on.
  Result<Run> Snapshot() const {
    const Result<Run> run = Borrowed();
    return run ? run->Updated({}) : run;
  }

  // Fills every listed tensor and the step. It changes nothing unless your optimizers would take the run's own steps.
  Status Restore(const Run& run) {
    const auto builder = Build(/*writes=*/true);
    if (!builder) return builder.status();
    Status status = Status::Of(onnx_resume_builder_restore(builder->get(), run.get(), step_));
    if (status && loss_scale_ && run.description().loss_scale) *loss_scale_ = *run.description().loss_scale;
    return status;
  }
  Status Restore(const std::filesystem::path& path) {
    const Result<Run> run = Run::Load(path);
    return run ? Restore(*run) : run.status();
  }

 private:
  using Builder = OnnxResumeBuilder*;

  Host& Add(std::function<OnnxResumeStatus(Builder)> call) {
    calls_.emplace_back(
        [call = std::move(call)](Builder builder, bool /*writes*/) { return Status::Of(call(builder)); });
    return *this;
  }

  // What owns its elements is held by reference, and a view by value.
  template <typename T>
  void List(T&& value, std::function<OnnxResumeStatus(Builder, const DLTensor*)> call) {
    using Plain = std::remove_cvref_t<T>;
    constexpr bool kIsView = std::is_same_v<Plain, Tensor> || std::ranges::borrowed_range<Plain> ||
                             (EigenDense<Plain> && !requires(Plain matrix) { matrix.conservativeResize(0, 0); });
    static_assert(kIsView || std::is_lvalue_reference_v<T>, "A temporary would be gone before the list is used.");
    std::function<Tensor()> view;
    if constexpr (kIsView) {
      view = [tensor = Tensor(value)] { return tensor; };
    } else {
      view = [&value] { return Tensor(value); };
    }
    calls_.emplace_back([view, call = std::move(call)](Builder builder, bool writes) {
      const Tensor tensor = view();
      if (writes && !tensor.is_writable())
        return detail::Invalid("a listed tensor is const, so it cannot be restored.");
      const DLTensor lent = tensor.dlpack();
      return Status::Of(call(builder, &lent));
    });
  }

  static int Call(void* update, int64_t step, const OnnxResumeTensor* named, size_t count) noexcept {
    Tensors tensors;
    for (const auto& [name, tensor] : std::span(named, count))
      tensors.emplace(name, Tensor(tensor, /*is_writable=*/true));
    (*static_cast<Update*>(update))(step, tensors);
    return 0;
  }

  Result<std::shared_ptr<OnnxResumeBuilder>> Build(bool writes) const {
    auto builder = detail::Own(onnx_resume_builder_free, onnx_resume_builder_create);
    Status status = builder ? Status::Of(onnx_resume_builder_set_step(builder->get(), *step_)) : builder.status();
    for (auto call = calls_.begin(); status && call != calls_.end(); ++call) status = (*call)(builder->get(), writes);
    if (status && prove_ && !writes) status = Status::Of(prove_(builder->get()));
    return status ? builder : status;
  }

  Result<Run> Borrowed() const {
    const auto builder = Build(/*writes=*/false);
    return builder ? Run::From(onnx_resume_builder_finish, builder->get()) : builder.status();
  }

  int64_t* step_;
  OnnxResumeLossScale* loss_scale_ = nullptr;
  std::vector<std::function<Status(Builder, bool writes)>> calls_;
  std::function<OnnxResumeStatus(Builder)> prove_;
  std::string last_weight_;
  std::string last_optimizer_;
  int optimizers_ = 0;
};

}  // namespace onnx_resume::inline v1
