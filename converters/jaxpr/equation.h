// One equation of a jaxpr, as the function that translates it sees it.
#pragma once

#include "base/json.h"
#include "base/refusal.h"
#include "onnx_ext/run/network.h"

namespace onnx_resume::jaxpr {

// Floats are float32, and integers int64.
DType ComputedType(const std::string& name);

// What the equations of one pass share.
struct Pass {
  GraphBuilder& builder;
  const std::vector<NamedTensor>& tensors;
  std::string gradients = {};  // As in the program. Empty if none is taken.
  bool unrolls = false;
  Network* training = nullptr;
  std::map<std::string, Dim> axes = {};
  std::map<size_t, Value> constants = {};         // The tensors that are weights of the run.
  absl::flat_hash_map<int, size_t> weights = {};  // From a value's id to the parameter that it is.
  Value turn = {};                                // Tells the turns of the loops around an equation apart.
  std::map<std::string, Value> draws = {};
  absl::flat_hash_map<int, Value> chances = {};  // Of being true, for each random mask.
  absl::flat_hash_map<int, Values> quotients = {};
};

struct Equation {
  Pass& pass;
  const Json& node;
  Values in;
  Value x = in.empty() ? Value() : in[0];
  GraphBuilder& builder = pass.builder;

  std::string op() const { return TextMember(node, "op"); }
  const Json& Param(std::string_view key) const { return Member(node.at("params"), key); }
  int64_t Int(std::string_view key) const { return Param(key).get<int64_t>(); }
  Ints IntList(std::string_view key) const { return Param(key).get<Ints>(); }
  Dim ExtentOf(const Json& extent) const;
  Dims ExtentsOf(const Json& extents) const;
  Dims Extents(std::string_view key) const { return ExtentsOf(Param(key)); }
  // Of the first output.
  Dims dims() const { return ExtentsOf(node.at("outputs").at(0).at("shape")); }
  std::string source_type() const { return node.at("outputs").at(0).at("dtype"); }
  DType dtype() const { return ComputedType(source_type()); }
};
using E = const Equation&;

struct Outputs {
  Outputs(Value one) : values{one} {}              // NOLINT(google-explicit-constructor)
  Outputs(Values all) : values(std::move(all)) {}  // NOLINT(google-explicit-constructor)
  Values values;
};

struct Primitive {
  std::string_view names;  // With spaces between them.
  std::function<Outputs(E)> translate;
};
using Table = std::vector<Primitive>;

Table ArithmeticPrimitives();
Table IndexingPrimitives();
Table LayoutPrimitives();
Table RandomPrimitives();
Table ReductionPrimitives();
Table WindowPrimitives();

Values Translate(Pass& pass, const Json& graph, const Values& inputs);

// Dropout is a few equations, and must be known as such to be switched off. `result` is the equation's own.
Value WithDropoutSwitch(E e, Value result);

// The axes below `rank` that are in none of the lists.
Ints AxesExcept(int64_t rank, const Ints& first, const Ints& second = {});
Ints Joined(Ints first, const Ints& second);
Ints Inverse(const Ints& permutation);
Dims DimsAt(Value x, const Ints& axes);
// Shaped to broadcast along `axis` of `rank` axes.
inline Value Along(Value vector, int64_t axis, int64_t rank) { return Unsqueeze(vector, AxisRange(1, rank - axis)); }
// With `gaps` elements between each two of an axis.
Value Spread(Value x, int64_t axis, int64_t gaps, Value fill);
// The places that sort along an axis. Equal elements keep their order.
Value SortingOrder(Value x, int64_t axis);

}  // namespace onnx_resume::jaxpr
