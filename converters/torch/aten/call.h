// One node of an ATen graph, as the function that translates it sees it.
#pragma once

#include <set>

#include "base/json.h"
#include "base/refusal.h"
#include "converters/graph/batch_checks.h"
#include "onnx_ext/graph/special_functions.h"

namespace onnx_resume::torch::aten {

// Floats are float32, and integers int64. Only Python's own floats are float64.
DType ComputedType(const std::string& name);

// The checks that a graph gets as outputs.
struct Checks {
  struct Entry {
    std::string kind;
    Value holds;
    std::string message;
  };
  Values arrays;  // The batch.
  std::vector<Entry> entries;
};

// An argument that is absent has its default. One that the function does not read is refused.
class Call {
 public:
  using Find = std::function<Value(const std::string& name)>;
  // `first`, if present, stands in for the first argument.
  Call(GraphBuilder& graph, const Json& node, Find find, Checks& checks, bool carries_gradient, Value first = {});

  GraphBuilder& builder;
  // If not, no gradient passes through the node, and ties need no care.
  const bool carries_gradient;

  // Without its namespace, and without the underscore of an operator that works in place.
  const std::string& op() const { return op_; }
  bool is_in_place() const { return TextMember(node_, "op").ends_with(op_ + "_"); }
  size_t output_count() const { return node_.at("outputs").size(); }
  int64_t result_rank() const { return std::ssize(node_.at("outputs").at(0).at("shape")); }
  // -1 if it varies.
  int64_t ResultExtent(int64_t axis) const;
  // In which the first output is computed. Bools are computed as integers.
  DType dtype() const;

  bool Has(const std::string& key) const { return arguments_.contains(key); }
  bool IsNumber(const std::string& key) const { return Has(key) && !arguments_[key].contains("value"); }
  void Ignore(std::initializer_list<const char*> keys) { read_.insert(keys.begin(), keys.end()); }
  Value x();
  Value Tensor(const std::string& key);
  // None in the list is an absent value.
  Values Tensors(const std::string& key);
  // A tensor or a number, in that type.
  Value Operand(const std::string& key, DType dtype, std::optional<double> fallback = {});
  Value Promoted(const std::string& key, std::optional<double> fallback = {}) {
    return Operand(key, dtype(), fallback);
  }
  Value PromotedX() { return Promoted(arguments_.begin().key()); }
  bool IsFloating(const std::string& key);

  double Number(const std::string& key, double fallback);
  int64_t Int(const std::string& key, int64_t fallback = 0);
  bool Flag(const std::string& key, bool fallback = false) { return Int(key, fallback) != 0; }
  std::string Text(const std::string& key, const std::string& fallback = {});
  // One number counts as a list of `count`, and so does the fallback.
  Ints IntList(const std::string& key, size_t count = 1, std::optional<int64_t> fallback = {});
  std::vector<double> Numbers(const std::string& key);
  Dim Extent(const std::string& key, Dim fallback = 0);
  Dims Extents(const std::string& key);
  // Of the first argument, and counted from the front. A scalar has the axis 0.
  int64_t Axis(const std::string& key = "dim", int64_t fallback = 0);

  // What PyTorch rejects in a batch. Nothing is checked of values that no array gives directly.
  void RejectIf(Value values, Value is_bad, std::string fault);
  void RequireInRange(Value indices, const IndexRange& range);
  void Assert(Value holds, std::string message);

  void Finish() const;

 private:
  const Json& Get(const std::string& key);
  Value ValueOf(const Json& argument, std::optional<DType> dtype = {});
  Dim ExtentOf(const Json& argument);

  const Json& node_;
  const Json& arguments_;
  std::string op_;
  Find find_;
  Checks& checks_;
  Value first_;
  std::set<std::string> read_;
};

// An output may be absent, and is then refused if anything reads it.
struct Results {
  Results(Value one) : values{one} {}              // NOLINT(google-explicit-constructor)
  Results(Values all) : values(std::move(all)) {}  // NOLINT(google-explicit-constructor)
  Results(std::initializer_list<Value> all) : values(all) {}
  Values values;
};

// Whether the outputs may share the first argument's memory.
enum class Sharing : uint8_t {
  kNever,
  kAlways,
  kReshaped,  // They do if PyTorch can arrange that, and have all its elements in their order.
};

struct Operator {
  std::string_view names;  // With spaces between them. Those of ATen need no namespace.
  std::function<Results(Call&)> translate;
  Sharing sharing = Sharing::kNever;
};
using Operators = std::vector<Operator>;
using C = Call&;

Operators ActivationOperators();
Operators ArithmeticOperators();
Operators CreationOperators();
Operators IndexingOperators();
Operators LayoutOperators();
Operators LossOperators();
Operators NormalizationOperators();
Operators ProductOperators();
Operators RandomOperators();
Operators ReductionOperators();
Operators ResamplingOperators();
Operators SequenceOperators();
Operators WindowOperators();

// What several of them share.

inline Value Flat(Value x) { return x.rank() == 1 ? x : ReshapeTo(x, {Product(DimsOf(x))}); }
inline Value Constants(Value x) { return IsFloat(x.dtype()) ? StopGradient(x) : x; }
// 0, with the gradient of x.
inline Value OnlyGradient(Value x) { return x - StopGradient(x); }
inline Dim AsDim(Value scalar) { return Dim(ReshapeTo(Cast(scalar, DType::kInt64), {1})); }
inline Value Gather(Value x, int64_t axis, Value indices) { return Emit("Gather", {x, indices}, {{"axis", axis}}); }
inline Value GatherElements(Value x, int64_t axis, Value indices) {
  return Emit("GatherElements", {x, indices}, {{"axis", axis}});
}
inline Value CumulativeSum(Value x, int64_t axis) {
  return Emit("CumSum", {x, BuilderOf(x).Constant(static_cast<double>(axis), DType::kInt64)});
}
// The places of the true elements of a vector.
inline Value TruePlaces(Value mask) { return Squeeze(Emit("NonZero", {mask}), {0}); }
// In the shape of x, each element's place in row-major order.
inline Value PlacesOf(Value x) { return ReshapeTo(Iota(BuilderOf(x), Product(DimsOf(x))), DimsOf(x)); }

// x with the `values` at those places. `reduction` is ScatterElements's.
Value Placed(Value x, Value places, Value values, const std::string& reduction = "none");
// Into parts of those sizes.
Values SplitInto(Value x, int64_t axis, const Dims& sizes);
// The greatest or least along an axis, which stays, and its index. The first of several gets the gradient.
Values FirstExtreme(Value x, int64_t axis, bool greatest = true);
// In training. Inference leaves it out.
Value Dropout(Value x, double rate);

}  // namespace onnx_resume::torch::aten
