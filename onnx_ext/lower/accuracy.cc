#include "onnx_ext/lower/accuracy.h"

#include <algorithm>

#include "base/refusal.h"
#include "onnx_ext/gradient/differentiate.h"
#include "onnx_ext/graph/ops.h"

namespace onnx_resume {
namespace {

// Of one term of a cross-entropy.
struct Comparison {
  Value labels;
  Value is_right;
};

class AccuracyFinder {
 public:
  AccuracyFinder(Value loss, const Values& arrays) : loss_(loss), builder_(BuilderOf(loss)) {
    for (const Value array : arrays) origins_[array.id()] = {.array = array};
  }

  std::map<std::string, Accuracy> Find() {
    std::map<std::string, Accuracy> found;
    for (const int index : builder_.Ancestors({loss_})) {
      const BuiltNode& node = builder_.node(index);
      if (node.depth > 0) continue;
      Follow(node);
      const auto has_rank = [&](Value each) { return !each || builder_.TypeOf(each).shape; };
      if (!std::ranges::all_of(node.in, has_rank) || !has_rank(node.out[0])) continue;
      const auto [labels, is_right] = node.Is("", "GatherElements") ? OfClassNumbers(node)
                                      : node.Is("", "ReduceSum")    ? OfProbabilities(node)
                                      : node.Is("", "Mul")          ? OfTwoClasses(node)
                                                                    : Comparison{};
      const std::string name = labels ? builder_.NameOf(origins_[labels.id()].array) : "";
      if (!labels || found.contains(name)) continue;
      // A term counts if the loss moves with it.
      const auto slope = Attempt([&] { return Differentiate({loss_}, {FullLike(loss_, 1)}, {node.out[0]})[0]; });
      if (!slope.ok() || !*slope) continue;
      const Value counts = ExpandTo(ToFloat(Not(Equal(*slope, 0))), DimsOf(node.out[0]));
      found[name] = {Sum(counts * ToFloat(is_right)), Sum(counts)};
    }
    return found;
  }

 private:
  // Whose values, and not only whose shapes, a value depends on.
  struct Origin {
    Value array = {};
    bool has_weights = false;
  };

  Origin OriginOf(Value value) const {
    if (const auto known = origins_.find(value.id()); known != origins_.end()) return known->second;
    return {.has_weights = value && builder_.ProducerOf(value) < 0 && IsFloat(value.dtype())};
  }

  void Follow(const BuiltNode& node) {
    Origin origin;
    for (const Value input : node.Is("", "Shape") || node.Is("", "Size") ? Values() : node.in) {
      const Origin own = OriginOf(input);
      // Of several arrays, the labels come last.
      origin = {own.array.id() > origin.array.id() ? own.array : origin.array, origin.has_weights || own.has_weights};
    }
    for (const Value output : node.out) origins_[output.id()] = origin;
  }

  bool IsGiven(Value value) const { return OriginOf(value).array && !OriginOf(value).has_weights; }

  // Without the weights of the classes.
  Value Unweighted(Value logs) const {
    const BuiltNode* product = MadeBy(logs, "Mul");
    return product && !OriginOf(product->in[1]).array ? product->in[0] : logs;
  }

  bool IsLogarithm(Value value, bool of_one_probability = false) const {
    const int producer = builder_.ProducerOf(value);
    if (producer < 0 || !OriginOf(value).has_weights) return false;
    const BuiltNode& node = builder_.node(producer);
    if (node.op == "Log" || node.op == (of_one_probability ? "Softplus" : "LogSoftmax")) return true;
    static const Strings keeping = {"Cast", "Max", "Neg", "Reshape", "Slice", "Transpose", "Where"};
    return std::ranges::count(keeping, node.op) > 0 &&
           std::ranges::any_of(node.in, [&](Value in) { return in && IsLogarithm(in, of_one_probability); });
  }

  static Value Best(Value x, int64_t axis, int64_t keep_axes) {
    return Emit("ArgMax", {x}, {{"axis", axis}, {"keepdims", keep_axes}});
  }

  Comparison OfClassNumbers(const BuiltNode& pick) const {
    const Value logs = Unweighted(pick.in[0]);
    const Value labels = pick.in[1];
    const int64_t axis = Axis(pick.Int("axis"), labels.rank());
    if (!IsGiven(labels) || !IsLogarithm(logs) || labels.shape()[axis] != 1) return {};
    return {labels, Equal(Best(logs, axis, 1), Cast(labels, DType::kInt64))};
  }

  Comparison OfProbabilities(const BuiltNode& sum) const {
    const BuiltNode* product = MadeBy(sum.in[0], "Mul");
    const Tensor* axes = sum.in.size() > 1 && sum.in[1] ? builder_.ConstantOf(sum.in[1]) : nullptr;
    for (size_t side = 0; product && axes && axes->count() == 1 && side < 2; ++side) {
      const Value logs = Unweighted(product->in[side]);
      const Value labels = product->in[1 - side];
      if (!IsGiven(labels) || !IsLogarithm(logs) || labels.rank() != logs.rank()) continue;
      const int64_t axis = axes->ToInts()[0];
      return {labels, Equal(Best(logs, axis, sum.Int("keepdims", 1)), Best(labels, axis, sum.Int("keepdims", 1)))};
    }
    return {};
  }

  // The term (1 - y) * log(1 - p), of either sign.
  Comparison OfTwoClasses(const BuiltNode& product) const {
    constexpr double kAboveLogOfTwo = 0.6931473;
    for (size_t side = 0; side < 2; ++side) {
      const BuiltNode* rest = MadeBy(product.in[side], "Sub");
      const Tensor* one = rest ? builder_.ConstantOf(rest->in[0]) : nullptr;
      const Value log = product.in[1 - side];
      if (!one || one->count() != 1 || one->Item() != 1 || !IsGiven(rest->in[1]) || !IsLogarithm(log, true)) continue;
      return {rest->in[1], Equal(ToFloat(Greater(Abs(log), kAboveLogOfTwo)), ToFloat(Greater(rest->in[1], 0.5)))};
    }
    return {};
  }

  Value loss_;
  GraphBuilder& builder_;
  absl::flat_hash_map<int, Origin> origins_;
};

}  // namespace

std::map<std::string, Accuracy> AccuraciesIn(Value loss, const Values& arrays) {
  return AccuracyFinder(loss, arrays).Find();
}

}  // namespace onnx_resume
