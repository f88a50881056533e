// Walks a jaxpr. Here are the equations that hold graphs of their own.
#include <absl/strings/str_split.h>

#include "converters/jaxpr/equation.h"
#include "converters/jaxpr/program.h"
#include "onnx_ext/graph/written_gradient.h"

namespace onnx_resume::jaxpr {
namespace {

const std::map<std::string, Primitive>& PrimitivesByName() {
  static const auto all = [] {
    std::map<std::string, Primitive> found;
    for (const auto table : {ArithmeticPrimitives, IndexingPrimitives, LayoutPrimitives, RandomPrimitives,
                             ReductionPrimitives, WindowPrimitives}) {
      for (const Primitive& row : table()) {
        for (const std::string& name : Strings(absl::StrSplit(row.names, ' '))) found.emplace(name, row);
      }
    }
    return found;
  }();
  return all;
}

Values Between(const Values& values, size_t begin, size_t end) {
  return {values.begin() + static_cast<int64_t>(begin), values.begin() + static_cast<int64_t>(end)};
}

class Walker {
 public:
  explicit Walker(Pass& pass) : pass_(pass), builder_(pass.builder) {}

  Values Run(const Json& graph, const Values& inputs) {
    for (size_t i = 0; const Json& id : graph.at("inputs")) values_[id.get<int>()] = inputs.at(i++);
    for (const Json& node : graph.at("nodes")) {
      const Equation e{pass_, node, Read(node.at("inputs"))};
      const std::string place = TextMember(node, "place");
      At(e.op() + (place.empty() ? "" : " at " + place), [&] {
        builder_.SetPrefix(e.op() + "/");
        const Values results = Apply(e);
        for (size_t i = 0; const Json& output : node.at("outputs"))
          values_[output.at("id").get<int>()] = Typed(results.at(i++), output);
      });
    }
    return Read(graph.at("outputs"));
  }

 private:
  Values Read(const Json& ids) const {
    Values values;
    for (const Json& id : ids) values.push_back(values_.at(id.get<int>()));
    return values;
  }

  Values Apply(E e) {
    const std::string op = e.op();
    if (op == "scan") return Loop(e);
    if (op == "cond") return Branches(e);
    if (op == "cotangents") return Cotangents(e.in);
    if (op == "with_gradients") {
      const size_t results = e.node.at("outputs").size();
      const size_t inputs = (e.in.size() - results) / 2;
      return WithGradients(Between(e.in, 0, results), Between(e.in, results, results + inputs),
                           Between(e.in, results + inputs, e.in.size()));
    }
    const auto found = PrimitivesByName().find(op);
    if (found == PrimitivesByName().end())
      Refuse(Unsupported("this primitive is not supported. Rewrite it with those that docs/support.md lists."));
    Values results = found->second.translate(e).values;
    results[0] = WithDropoutSwitch(e, results[0]);
    return results;
  }

  // With the type and the fixed extents that JAX has found.
  Value Typed(Value value, const Json& output) {
    const DType dtype = ComputedType(output.at("dtype"));
    value = Cast(value, dtype);
    const Json& extents = output.at("shape");
    Shape shape = builder_.TypeOf(value).shape.value_or(Shape(extents.size(), -1));
    if (shape.size() != extents.size()) throw std::logic_error("a translation has another rank than its primitive");
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      if (extents[axis].is_number()) shape[axis] = extents[axis];
    }
    if (builder_.TypeOf(value).shape != shape) builder_.SetType(value, {dtype, shape});
    return value;
  }

  Values Loop(E e) {
    const Json& body = e.Param("body");
    const size_t carried = e.Int("carried");
    const bool is_reversed = e.Param("reverse") == true;
    const Dim length = e.ExtentOf(e.Param("length"));
    Values sequences = Between(e.in, carried, e.in.size());
    if (pass_.unrolls) return Unrolled(body, Between(e.in, 0, carried), sequences, length.number(), is_reversed);
    const bool draws = e.Param("draws") == true && pass_.training;
    if (draws || sequences.empty()) sequences.push_back(Iota(builder_, length));
    const Value outer = pass_.turn;
    const auto turn = [&](const Values& items) {
      if (draws) pass_.turn = outer ? outer * ScalarOf(builder_, length, DType::kInt64) + items.back() : items.back();
      return Run(body, items);
    };
    const Values results = builder_.Scan(Between(e.in, 0, carried), sequences, turn, is_reversed);
    pass_.turn = outer;
    return results;
  }

  Values Unrolled(const Json& body, Values states, const Values& sequences, int64_t length, bool is_reversed) {
    constexpr int64_t kMostTurns = 256;
    if (length > kMostTurns) Refuse(Unsupported("an update can hold a loop of at most ", kMostTurns, " turns."));
    std::vector<Values> stacked(body.at("outputs").size() - states.size(), Values(length));
    for (int64_t turn = 0; turn < length; ++turn) {
      const int64_t at = is_reversed ? length - 1 - turn : turn;
      Values inputs = states;
      for (const Value sequence : sequences) inputs.push_back(Take(sequence, 0, at));
      const Values results = Run(body, inputs);
      states = Between(results, 0, states.size());
      for (size_t i = 0; i < stacked.size(); ++i) stacked[i][at] = Unsqueeze(results[states.size() + i], {0});
    }
    for (const Values& parts : stacked) states.push_back(Concat(parts, 0));
    return states;
  }

  // All are computed. One that is not taken passes no gradient on, not even a NaN.
  Values Branches(E e) {
    Values results;
    for (double number = 0; const Json& branch : e.Param("branches")) {
      const Value is_taken = Equal(e.x, number++);
      Values inputs = Between(e.in, 1, e.in.size());
      for (Value& input : inputs) {
        if (!pass_.gradients.empty() && IsFloat(input.dtype()) && !builder_.ConstantOf(input))
          input = Where(is_taken, input, StopGradient(input));
      }
      const Values own = Run(branch, inputs);
      for (size_t i = 0; i < results.size(); ++i)
        results[i] = own[i].Is(results[i]) ? own[i] : Select(is_taken, own[i], results[i]);
      if (results.empty()) results = own;
    }
    return results;
  }

  Pass& pass_;
  GraphBuilder& builder_;
  absl::flat_hash_map<int, Value> values_;
};

}  // namespace

DType ComputedType(const std::string& name) {
  if (name == "bool") return DType::kBool;
  if (name.starts_with("int") || name.starts_with("uint")) return DType::kInt64;
  if (IsFloat(DTypeFromName(name))) return DType::kFloat32;
  Refuse(Unsupported("it computes in ", name, ", which a run cannot. Use real numbers of 16 bits or more."));
}

Dim Equation::ExtentOf(const Json& extent) const {
  if (extent.is_number()) return extent.get<int64_t>();
  if (extent.is_string()) return pass.axes.at(extent);
  const std::string op = extent.at(0);
  const Dim a = ExtentOf(extent.at(1));
  const Dim b = ExtentOf(extent.at(2));
  if (op == "+" || op == "-") return op == "+" ? a + b : a - b;
  if (op == "*") return a * b;
  if (op == "max" || op == "min") return op == "max" ? a.AtLeast(b) : a + b - a.AtLeast(b);
  const Dim rest(Mod(a.In(builder), b.In(builder)));
  return op == "mod" ? rest : (a - rest) / b;
}

Dims Equation::ExtentsOf(const Json& extents) const {
  Dims dims;
  for (const Json& extent : extents) dims.push_back(ExtentOf(extent));
  return dims;
}

Values Translate(Pass& pass, const Json& graph, const Values& inputs) { return Walker(pass).Run(graph, inputs); }

Strings Primitives() {
  Strings names = {"cond", "scan"};
  for (const auto& [name, row] : PrimitivesByName()) names.push_back(name);
  std::ranges::sort(names);
  return names;
}

}  // namespace onnx_resume::jaxpr
