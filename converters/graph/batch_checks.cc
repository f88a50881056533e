#include "converters/graph/batch_checks.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <set>

#include "onnx_ext/run/build_model.h"
#include "optimizers/custom_rule.h"

namespace onnx_resume {
namespace {

bool IsOneOf(const BuiltNode& node, std::initializer_list<std::string_view> ops) {
  return std::ranges::count(ops, node.op) > 0;
}

// The ids of the values that `root` is computed from, not looking behind those that `follows` rejects.
std::set<int> ValuesBehind(Value root, absl::FunctionRef<bool(Value, const BuiltNode&)> follows) {
  const GraphBuilder& builder = BuilderOf(root);
  std::set<int> found;
  for (Values pending = {root}; !pending.empty();) {
    const Value value = pending.back();
    pending.pop_back();
    if (!value || !found.insert(value.id()).second || builder.ProducerOf(value) < 0) continue;
    const BuiltNode& node = builder.node(builder.ProducerOf(value));
    if (follows(value, node)) pending.insert(pending.end(), node.in.begin(), node.in.end());
  }
  return found;
}

Values ArraysOf(const Network& network) {
  Values arrays = network.inputs;
  arrays.insert(arrays.end(), network.targets.begin(), network.targets.end());
  return arrays;
}

// Those whose values it depends on. If it is `direct`, not through the result of a search or a comparison.
Strings ArraysBehind(Value value, const Values& arrays, bool direct) {
  const std::set<int> behind = ValuesBehind(value, [&](Value each, const BuiltNode& node) {
    const bool is_found = IsOneOf(node, {"ArgMax", "ArgMin", "TopK", "NonZero"}) || each.dtype() == DType::kBool;
    return !IsOneOf(node, {"Shape", "Size"}) && !(direct && is_found);
  });
  Strings names;
  for (const Value array : arrays) {
    if (behind.contains(array.id())) names.push_back(BuilderOf(array).NameOf(array));
  }
  return names;
}

// ONNX Runtime's maximum passes over a NaN, where PyTorch and JAX pass it on.
class HiddenNaN {
 public:
  HiddenNaN(Network& network, Run& run) : network_(network), run_(run), builder_(network.builder) {}

  void AddChecks() {
    for (const Value array : ArraysOf(network_)) {
      if (IsFloat(array.dtype())) reach_[array.id()].whole = {array.id()};
      arrays_[array.id()] = array;
    }
    // A NaN that reaches a gradient then skips the step, as it does in the source.
    if (TakesNaN(run_)) {
      for (const size_t index : TrainedParameters(run_)) reach_[network_.parameters[index].id()].is_trained = true;
    }
    const std::set<int> floats =
        ValuesBehind(network_.loss, [](Value value, const BuiltNode&) { return IsFloat(value.dtype()); });
    for (const int index : builder_.Ancestors({network_.loss})) {
      const BuiltNode& node = builder_.node(index);
      const auto counts = [&](Value out) { return IsFloat(out.dtype()) && floats.contains(out.id()); };
      if (node.depth == 0 && std::ranges::any_of(node.out, counts)) Follow(node);
    }
  }

 private:
  // The arrays in which any NaN shows in a value, and those in which only some places count.
  struct Reach {
    std::set<int> whole;
    std::set<int> partial;
    bool is_trained = false;
  };

  void Follow(const BuiltNode& node) {
    Reach reach;
    for (const Value input : node.in) {
      const Reach& before = reach_[input.id()];
      reach.whole.insert(before.whole.begin(), before.whole.end());
      reach.partial.insert(before.partial.begin(), before.partial.end());
      reach.is_trained |= before.is_trained;
    }
    std::erase_if(reach.partial, [&](int array) { return checked_.contains(array); });
    if (IsOneOf(node, {"MaxPool", "GlobalMaxPool", "ReduceMax", "ReduceMin"})) {
      for (const int array : std::exchange(reach.whole, {})) {
        checked_.insert(array);
        reach.partial.erase(array);
        RequireNoNaN(arrays_.at(array));
      }
      if (!std::exchange(reach.partial, {}).empty()) RequireNoNaN(node.in[0]);
    } else if (reach.is_trained && IsOneOf(node, {"Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul", "Scan"})) {
      reach = {.is_trained = true};
    } else if (IsOneOf(node, {"Compress", "If", "Loop", "Scan", "Slice", "Split", "Trilu", "Where"}) ||
               node.op.starts_with("Gather") || node.op.starts_with("Scatter")) {
      reach.partial.merge(std::exchange(reach.whole, {}));
    }
    for (const Value output : node.out) reach_[output.id()] = reach;
  }

  // Squares cannot cancel, so only a NaN makes their sum NaN.
  void RequireNoNaN(Value x) {
    const Value squares = Emit("ReduceSumSquare", {ToFloat(x)}, {{"keepdims", int64_t{0}}});
    builder_.SetType(squares, {DType::kFloat32, Shape{}});
    AddBatchCheck(Not(Emit("IsNaN", {squares})), "holds NaN. Replace it, or leave those rows out.", network_, run_);
  }

  Network& network_;
  Run& run_;
  GraphBuilder& builder_;
  std::map<int, Value> arrays_;
  std::map<int, Reach> reach_;
  std::set<int> checked_;
};

}  // namespace

void AddBatchCheck(Value holds, std::string_view fault, Network& network, Run& run) {
  const GraphBuilder& builder = network.builder;
  const bool is_in_scan = builder.ProducerOf(holds) >= 0 && builder.node(builder.ProducerOf(holds)).depth > 0;
  if (is_in_scan || std::ranges::any_of(network.checks, [&](Value earlier) { return earlier.Is(holds); })) return;
  const Strings arrays = ArraysBehind(holds, ArraysOf(network), /*direct=*/false);
  network.checks.push_back(holds);
  run.checks.push_back({kBatchCheck, arrays.empty()
                                         ? absl::StrCat("the batch ", fault)
                                         : absl::StrCat("the array '", absl::StrJoin(arrays, "' or '"), "' ", fault)});
}

Value NoneOf(Value flags) {
  const Value count = Emit("ReduceSum", {ToFloat(flags)}, {{"keepdims", int64_t{0}}});
  BuilderOf(flags).SetType(count, {DType::kFloat32, Shape{}});
  return Equal(count, 0);
}

void RefuseBatchIf(Value is_bad, std::string_view fault, Network& network, Run& run) {
  AddBatchCheck(NoneOf(is_bad), fault, network, run);
}

bool IsGivenDirectly(Value value, const Values& arrays) {
  return !ArraysBehind(value, arrays, /*direct=*/true).empty();
}

Value IsOutOfRange(Value indices, const IndexRange& range) {
  const Value wide = Cast(indices, DType::kInt64);
  const Value count = ScalarOf(BuilderOf(indices), range.count, DType::kInt64);
  const Value is_bad = Or(Less(wide, range.counts_from_end ? Operand(0 - count) : Operand(0)), Not(Less(wide, count)));
  return range.ignored ? And(is_bad, Not(Equal(wide, static_cast<double>(*range.ignored)))) : is_bad;
}

std::string FaultOf(const IndexRange& range) {
  const int64_t known = range.count.number();
  const std::string bounds = range.count.known()
                                 ? absl::StrCat("outside ", range.counts_from_end ? -known : 0, " to ", known - 1)
                                 : "that is out of range";
  return absl::StrCat("holds ", range.noun, " ", bounds,
                      range.ignored ? absl::StrCat(", other than the ignored ", *range.ignored) : "",
                      ". Fix the data, or leave those rows out.");
}

void RequireInRange(Value indices, const IndexRange& range, Network& network, Run& run) {
  if (IsGivenDirectly(indices, ArraysOf(network)))
    RefuseBatchIf(IsOutOfRange(indices, range), FaultOf(range), network, run);
}

void CompleteBatchChecks(Network& network, Run& run) {
  if (!network.loss) return;
  network.builder.SetPrefix("batch/");
  HiddenNaN(network, run).AddChecks();
  for (size_t i = 0, number = 0; i < run.checks.size(); ++i) {
    if (run.checks[i].name != kBatchCheck) continue;
    const Values read = network.builder.LeavesOf({network.checks[i]});
    const bool reads_target = std::ranges::any_of(
        network.targets, [&](Value target) { return std::ranges::binary_search(read, target.id(), {}, &Value::id); });
    run.checks[i].name = absl::StrCat(reads_target ? kTargetCheck : kInputCheck, number++);
  }
}

}  // namespace onnx_resume
