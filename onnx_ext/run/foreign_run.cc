#include "onnx_ext/run/foreign_run.h"

#include <absl/container/flat_hash_map.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "base/bands.h"
#include "base/json.h"
#include "onnx_ext/expansion/standard_optimizers.h"
#include "onnx_ext/proto/onnx_tools.h"
#include "onnx_ext/run/trained.h"
#include "optimizers/program.h"

namespace onnx_resume {
namespace {

// A scalar of the graph, as the next step will compute it.
struct Scalar {
  double value = 0;
  bool varies = false;
  std::string follows = {};  // The state of which it is always `value` minus the present value more.
};

// One entry of training_info.
class StageReader {
 public:
  StageReader(const Model& model, const Training& training, ForeignRun& found)
      : joined_(Concatenated(model, training)),
        initializers_(InitializersOf(std::as_const(joined_))),
        next_of_(training.update_binding.begin(), training.update_binding.end()),
        found_(found),
        run_(found.run) {
    for (size_t i = 0; i < run_.parameters.size(); ++i) index_of_[run_.parameters[i].name] = i;
  }

  // Whether the rules say all that it does.
  bool Read() {
    for (const auto& [name, tensor] : initializers_) {
      if (tensor->count() != 1) continue;
      scalars_[name] = {tensor->Item(), next_of_.contains(name), next_of_.contains(name) ? name : ""};
    }
    for (const Node& node : joined_.graph.nodes) Follow(node);
    for (const auto& [name, next] : next_of_) {
      const auto scalar = scalars_.find(next);
      if (scalar == scalars_.end() || scalar->second.follows != name ||
          scalar->second.value != scalars_[name].value + 1 || !(std::abs(scalars_[name].value) < 0x1p53))
        continue;
      found_.counters[name] = static_cast<int64_t>(scalars_[name].value);
      explained_.insert(name);
    }
    for (const Node& node : joined_.graph.nodes) {
      if (IsStandardOptimizer(node)) AddGroup(node);
    }
    return is_plain_ && std::ranges::all_of(next_of_, [&](const auto& binding) {
             const auto& [name, next] = binding;
             return explained_.contains(name) || (index_of_.contains(name) && !after_gradients_.contains(next));
           });
  }

 private:
  void Follow(const Node& node) {
    if (node.Is(kTrainingDomain, "Gradient")) {
      const auto xs = node.Get<Strings>("xs");
      for (size_t i = 0; i < std::min({xs.size(), node.inputs.size(), node.outputs.size()}); ++i) {
        if (node.inputs[i] == xs[i]) gradient_of_[xs[i]] = node.outputs[i];
      }
    }
    if (node.domain == kTrainingDomain ||
        std::ranges::any_of(node.inputs, [&](const std::string& name) { return after_gradients_.contains(name); }))
      after_gradients_.insert(node.outputs.begin(), node.outputs.end());
    if (const auto scalar = node.outputs.size() == 1 && node.domain.empty() ? Evaluate(node) : std::nullopt)
      scalars_[node.outputs[0]] = *scalar;
  }

  std::optional<Scalar> Evaluate(const Node& node) {
    if (node.op == "Constant") {
      if (node.attributes.contains("value_int")) return Scalar{static_cast<double>(node.Int("value_int"))};
      if (node.attributes.contains("value_float")) return Scalar{node.Get("value_float", 0.0F)};
      const bool is_scalar = node.attributes.contains("value") && node.Get<Tensor>("value").count() == 1;
      return is_scalar ? std::optional(Scalar{node.Get<Tensor>("value").Item()}) : std::nullopt;
    }
    const std::optional<Op> op = OpNamed(node.op);
    std::array<Scalar, 3> x;
    if (!op || *op > Op::kIdentity || node.inputs.size() > x.size() || node.inputs.empty()) return std::nullopt;
    Scalar result;
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (!scalars_.contains(node.inputs[i])) return std::nullopt;
      result.varies |= (x[i] = scalars_[node.inputs[i]]).varies;
    }
    // A quotient of integers is rounded, and no type is known here.
    const bool are_whole = x[0].value == std::floor(x[0].value) && x[1].value == std::floor(x[1].value);
    const DType dtype = op == Op::kCast ? DTypeFromOnnx(node.Int("to")) : DType::kFloat64;
    const bool is_integer = !floats_.contains(node.inputs[0]) && !IsFloatLeaf(node.inputs[0]) && are_whole;
    result.value =
        EvaluateScalar(*op, op == Op::kDiv && is_integer ? DType::kInt64 : dtype, x[0].value, x[1].value, x[2].value);
    if (op == Op::kCast ? IsFloat(dtype) : !is_integer) floats_.insert(node.outputs[0]);
    if (op == Op::kIdentity || (op == Op::kAdd && x[0].varies != x[1].varies) || (op == Op::kSub && !x[1].varies))
      result.follows = x[0].follows + x[1].follows;
    return result;
  }

  bool IsFloatLeaf(const std::string& name) const {
    if (initializers_.contains(name)) return IsFloat(initializers_.at(name)->dtype());
    const auto maker = std::ranges::find(joined_.graph.nodes, Strings{name}, &Node::outputs);
    return maker != joined_.graph.nodes.end() && maker->op == "Constant" &&
           (maker->attributes.contains("value_float") || IsFloat(maker->Get<Tensor>("value").dtype()));
  }

  // The updates so far, as our rule counts them.
  int64_t CountOf(const Node& node) {
    const auto time = scalars_.find(node.inputs[1]);
    if (time == scalars_.end() || !(std::abs(time->second.value) < 0x1p53)) {
      is_plain_ = false;
      return 0;
    }
    // Adam numbers its updates from 1, and corrects no bias at 0.
    const int64_t count = static_cast<int64_t>(time->second.value) - (node.op == "Adam" ? 1 : 0);
    const bool is_read = node.op == "Adam" || node.Get("decay_factor", 0.0F) != 0 ||
                         (node.op == "Momentum" && node.Get("beta", 1.0F) != 1);
    is_plain_ &= !is_read || (count >= 0 && found_.counters.contains(time->second.follows));
    return std::max<int64_t>(count, 0);
  }

  Group GroupOf(const Node& node, const StandardOptimizer& standard) {
    const auto rate = scalars_.find(node.inputs[0]);
    Group group{.rule = standard.rule, .rate = {rate == scalars_.end() ? NAN : rate->second.value}};
    if (rate == scalars_.end() || rate->second.varies) {
      is_plain_ = false;
      run_.Assume("The graph computes the learning rate at each step; `train` follows it.");
    }
    if (standard.rate_decay != 0)
      group.rate.schedules = {{"inverse_time", {{"steps", 1.0}, {"factor", standard.rate_decay}}}};
    if (standard.coupled_decay != 0) group.decay = {"coupled", {standard.coupled_decay}};
    if (standard.decay_after != 0 && group.rate.base > 0) {
      group.rule.settings["decay_after"] = standard.decay_after / group.rate.base;
    } else if (standard.decay_after != 0) {
      is_plain_ = false;
    }
    return group;
  }

  void AddGroup(const Node& node) {
    const StandardOptimizer standard = ReadStandardOptimizer(node, [](float number) { return number; });
    Group& group = Placed(GroupOf(node, standard), CountOf(node));
    const size_t weights = standard.weight_count;
    const auto is_assigned = [&](const std::string& name, size_t output) {
      return next_of_.contains(name) && next_of_[name] == node.outputs[output] && explained_.insert(name).second;
    };
    for (size_t w = 0; w < weights; ++w) {
      const std::string& name = node.inputs[2 + w];
      is_plain_ &=
          index_of_.contains(name) && is_assigned(name, w) && gradient_of_[name] == node.inputs[2 + weights + w];
      if (!index_of_.contains(name)) continue;
      Parameter& parameter = run_.parameters[group.parameters.emplace_back(index_of_[name])];
      for (size_t s = 0; s < standard.slots.size(); ++s) {
        const std::string& slot = node.inputs[2 + (2 + s) * weights + w];
        is_plain_ &= is_assigned(slot, (1 + s) * weights + w);
        if (!initializers_.contains(slot)) continue;
        parameter.slots[standard.slots[s]] = *initializers_.at(slot);
        run_.stored_names[SlotName(parameter, standard.slots[s])] = slot;
      }
    }
  }

  // A writer may have one node for each weight. Those that do the same are one group.
  Group& Placed(Group group, int64_t count) {
    auto optimizer = std::ranges::find(run_.optimizers, count, &Optimizer::count);
    if (optimizer == run_.optimizers.end())
      optimizer = run_.optimizers.insert(optimizer, {absl::StrCat("optimizer_", run_.optimizers.size()), count});
    for (Group& other : optimizer->groups) {
      if (other.rule == group.rule && other.rate == group.rate && other.decay == group.decay) return other;
    }
    const size_t number = optimizer->groups.size();
    group.name = number == 0 ? optimizer->name : absl::StrCat(optimizer->name, "/group_", number);
    return optimizer->groups.emplace_back(std::move(group));
  }

  Model joined_;
  std::map<std::string, const Tensor*> initializers_;
  std::map<std::string, std::string> next_of_;
  ForeignRun& found_;
  Run& run_;
  std::map<std::string, size_t> index_of_;
  absl::flat_hash_map<std::string, Scalar> scalars_;
  std::set<std::string> floats_;
  std::map<std::string, std::string> gradient_of_;
  std::set<std::string> after_gradients_;
  std::set<std::string> explained_;
  bool is_plain_ = true;
};

// Without a counter, only the note that `train` has left tells it.
int64_t StepOf(const Model& model, const ForeignRun& found) {
  int64_t step = 0;
  for (const auto& [name, count] : found.counters) step = std::max(step, count);
  if (!found.counters.empty() || !model.metadata.contains(kPositionKey)) return step;
  const Json position = At("its place in the data", [&] { return ParseJson(model.metadata.at(kPositionKey)); });
  return Member(position, "step").is_number_integer() ? position["step"].get<int64_t>() : 0;
}

}  // namespace

ForeignRun DescribeForeign(const Model& model) {
  ForeignRun found{
      {.source = {.framework = "onnx", .format = "ONNX without a manifest", .written_by = model.producer}}};
  Run& run = found.run;
  for (const auto& [name, tensor] : model.graph.initializers) run.parameters.push_back({name, tensor});
  found.rules_say_all = model.training.size() == 1;
  for (const Training& training : model.training) {
    found.rules_say_all &= StageReader(model, training, found).Read();
    if (InitializationOf(training)) {
      run.Assume(AwaitsInitialization(model)
                     ? "The weights are zeros, so its initialization graph gives the first ones."
                     : "It resumes from the stored weights. Its initialization graph is not run.");
    }
  }
  run.step = StepOf(model, found);
  found.rules_say_all &= !run.optimizers.empty();
  if (!found.rules_say_all && !model.training.empty()) {
    run.Assume(run.optimizers.empty()
                   ? "The graph updates its weights without a standard optimizer; `train` follows it as written."
                   : "The graph's update does more than these optimizers show, such as clipping; `train` follows it as "
                     "written.");
  }
  return found;
}

bool AwaitsInitialization(const Model& model) {
  if (WasTrained(model.metadata)) return false;
  const auto initializers = InitializersOf(model);
  bool is_bound = false;
  for (const Training& training : model.training) {
    for (const auto& [name, value] : InitializationOf(training).value_or(Initialization()).binding) {
      if (!initializers.contains(name) || MagnitudeOf(*initializers.at(name)).largest != 0) return false;
      is_bound = true;
    }
  }
  return is_bound;
}

}  // namespace onnx_resume
