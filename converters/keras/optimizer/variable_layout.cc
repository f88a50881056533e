#include "converters/keras/optimizer/variable_layout.h"

#include <algorithm>

#include "optimizers/rules.h"

namespace onnx_resume::keras {
namespace {

using Kind = VariableRole::Kind;
using enum Generation;

// A stretch of the list, in each form that some version gives it.
using Segment = std::vector<VariableLayout>;

VariableLayout operator+(VariableLayout first, const VariableLayout& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

class OptimizerLayout {
 public:
  OptimizerLayout(const KerasOptimizer& optimizer, size_t index, const Dialect& dialect,
                  const std::vector<TrainedWeight>& weights, const Run& run)
      : optimizer_(optimizer), index_(index), dialect_(dialect), run_(run), rule_(optimizer.group.rule.kind) {
    for (const TrainedWeight& weight : weights) {
      if (weight.optimizer == index) weights_.push_back(&weight);
    }
  }

  std::vector<Segment> Segments() const { return optimizer_.generation <= kLegacy ? OldSegments() : NewSegments(); }

 private:
  VariableLayout Scalar(Kind kind) const { return {{kind, index_}}; }
  const Shape& ShapeOf(const TrainedWeight& weight) const { return run_.parameters[weight.parameter].value.shape(); }

  // The named slots for one weight after another. An empty name is a variable that we do not need.
  VariableLayout Paired(const Strings& slots, const std::optional<Shape>& shape = {}) const {
    VariableLayout layout;
    for (const TrainedWeight* weight : weights_) {
      for (const std::string& slot : slots) {
        layout.push_back({slot.empty() ? Kind::kUnused : Kind::kSlot, index_, weight->parameter, slot,
                          shape.value_or(ShapeOf(*weight))});
      }
    }
    return layout;
  }

  VariableLayout Grouped(const Strings& slots) const {
    VariableLayout layout;
    for (const std::string& slot : slots) layout = std::move(layout) + Paired({slot});
    return layout;
  }

  Strings RuleSlots() const {
    Strings names;
    for (const SlotSpec& slot : FindEntry(Rules(), rule_)->slots(optimizer_.group.rule, {1})) {
      if (!slot.shape.empty()) names.push_back(slot.name);
    }
    // These two keep a momentum even when it is 0.
    if (rule_ == "sgd" && (optimizer_.generation == kStandalone || optimizer_.generation == kKeras2))
      names.emplace_back();
    return names;
  }

  std::vector<Segment> OldSegments() const {
    const bool standalone = optimizer_.generation == kStandalone;
    const bool may_lack_count = standalone && (rule_ == "rmsprop" || rule_ == "adagrad" || rule_ == "adadelta");
    std::vector<Segment> segments = {may_lack_count ? Segment{Scalar(Kind::kCount), {}}
                                                    : Segment{Scalar(Kind::kCount)}};
    if (!optimizer_.wrapper_slot.empty()) {
      segments.push_back({Grouped({optimizer_.wrapper_slot})});
      if (rule_ != "nadam") segments.push_back({{}, Scalar(Kind::kUnused)});
    }
    if (rule_ == "nadam") segments.push_back({Scalar(Kind::kMomentumProduct), {}});
    segments.push_back({rule_ == "ftrl" ? Paired(RuleSlots()) : Grouped(RuleSlots())});
    if (standalone && rule_ == "adam" && !optimizer_.group.rule.Flag("amsgrad"))
      segments.push_back({Paired({""}, Shape{1}), Paired({""}, Shape{}), {}});
    return segments;
  }

  // Two forms, of which Keras 3.10 changed from one to the other.
  Segment ByVersion(const VariableLayout& before, const VariableLayout& since) const {
    return !dialect_.keras3() ? Segment{before, since} : Segment{dialect_.AtLeast(3, 10) ? since : before};
  }

  std::vector<Segment> NewSegments() const {
    const bool keras3 = optimizer_.generation == kKeras3;
    std::vector<Segment> segments = {{Scalar(Kind::kCount)}};
    // A schedule takes the rate's variable away. The user may have put a number in a schedule's place.
    if (keras3)
      segments.push_back(optimizer_.group.rate.schedules.empty() ? Segment{Scalar(Kind::kRate), {}}
                                                                 : Segment{{}, Scalar(Kind::kUnused)});
    Strings extras;
    for (const auto& [step, slot] : {std::pair{"ema", "average"}, {"accumulate", "gradient_sum"}}) {
      if (std::ranges::count(optimizer_.steps, step, &Spec::kind) > 0) extras.emplace_back(slot);
    }
    segments.push_back(ByVersion(Paired(extras), Grouped(extras)));
    const VariableLayout slots = NewRuleSlots();
    const bool has_product = keras3 && rule_ == "nadam" && !weights_.empty();
    segments.push_back(has_product
                           ? ByVersion(Scalar(Kind::kMomentumProduct) + slots, slots + Scalar(Kind::kMomentumProduct))
                           : Segment{slots});
    return segments;
  }

  VariableLayout NewRuleSlots() const {
    if (rule_ == "rmsprop") return Grouped(RuleSlots());
    if (rule_ == "adam")
      return Paired({"m", "v"}) + Paired(optimizer_.group.rule.Flag("amsgrad") ? Strings{"v_max"} : Strings{});
    if (rule_ != "adafactor" && rule_ != "muon") return Paired(RuleSlots());
    VariableLayout layout;
    for (const TrainedWeight* weight : weights_) {
      const Shape& shape = ShapeOf(*weight);
      const bool factored = rule_ == "adafactor" && shape.size() >= 2;
      if (rule_ == "adafactor" && !factored && optimizer_.generation == kKeras3)
        layout = std::move(layout) + Scalar(Kind::kUnused) + Scalar(Kind::kUnused);
      for (const SlotSpec& slot : FindEntry(Rules(), weight->group.rule.kind)->slots(weight->group.rule, shape)) {
        layout.push_back({Kind::kSlot, index_, weight->parameter, slot.name, slot.shape});
      }
      // The product of the two factors, which each step computes afresh.
      if (factored) layout.push_back({Kind::kUnused, index_, weight->parameter, "", shape});
    }
    return layout;
  }

  const KerasOptimizer& optimizer_;
  size_t index_;
  const Dialect& dialect_;
  const Run& run_;
  std::string rule_;
  std::vector<const TrainedWeight*> weights_;
};

std::vector<Segment> SegmentsOf(const OptimizerSetup& setup, const Dialect& dialect,
                                const std::vector<TrainedWeight>& weights, const Run& run) {
  std::vector<Segment> segments;
  if (setup.keras3_scale_wrapper)
    segments.push_back({{{Kind::kUnused}, {Kind::kUnused}, {Kind::kGoodSteps}, {Kind::kLossScale}}});
  if (setup.routing == OptimizerSetup::Routing::kByPath) segments.push_back({{{Kind::kStep}, {Kind::kUnused}}});
  for (size_t i = 0; i < setup.optimizers.size(); ++i) {
    std::ranges::move(OptimizerLayout(setup.optimizers[i], i, dialect, weights, run).Segments(),
                      std::back_inserter(segments));
  }

  return segments;
}

}  // namespace

VariableLayout NewestLayout(const OptimizerSetup& setup, const Dialect& dialect,
                            const std::vector<TrainedWeight>& weights, const Run& run) {
  VariableLayout layout;
  for (const Segment& segment : SegmentsOf(setup, dialect, weights, run)) layout = std::move(layout) + segment[0];
  return layout;
}

std::vector<VariableLayout> FittingLayouts(const OptimizerSetup& setup, const Dialect& dialect,
                                           const std::vector<TrainedWeight>& weights, const Run& run,
                                           const std::vector<StoredVariable>& variables) {
  const auto fits = [](const VariableRole& role, const StoredVariable& variable) {
    return role.shape == variable.tensor.shape() && (role.kind != Kind::kRate || IsFloat(variable.tensor.dtype()));
  };
  std::vector<VariableLayout> layouts = {{}};
  for (const Segment& segment : SegmentsOf(setup, dialect, weights, run)) {
    std::vector<VariableLayout> longer;
    for (const VariableLayout& layout : layouts) {
      for (const VariableLayout& form : segment) {
        const bool continues = layout.size() + form.size() <= variables.size() &&
                               std::equal(form.begin(), form.end(), variables.begin() + std::ssize(layout), fits);
        if (continues && std::ranges::count(longer, layout + form) == 0) longer.push_back(layout + form);
      }
    }
    layouts = std::move(longer);
  }
  std::erase_if(layouts, [&](const VariableLayout& layout) { return layout.size() != variables.size(); });
  return layouts;
}

}  // namespace onnx_resume::keras
