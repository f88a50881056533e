#include "converters/tensorflow/operators.h"

#include <algorithm>

#include "base/registry.h"

namespace onnx_resume::tf1 {
namespace {

const std::vector<OperatorEntry>& AllOperators() {
  static const std::vector<OperatorEntry> all = [] {
    std::vector<OperatorEntry> entries = ArrayOperators();
    std::ranges::copy(LayerOperators(), std::back_inserter(entries));
    return entries;
  }();
  return all;
}

// Arithmetic on extents keeps track of those that are known.
Flows OnExtents(const OperatorCall& c) {
  const auto has_extents = [](const Flow& each) { return each.extents.has_value(); };
  if (c.inputs.empty() || !std::ranges::all_of(c.inputs, has_extents)) return {};
  if (c.node.op == "Cast" && c.evaluator.Widened(c.node.TypeIn("DstT")) == DType::kInt64) return {c.inputs[0]};
  if (!c.node.IsAny({"Add", "AddV2", "Sub", "Mul"})) return {};
  const Dims a = c.Extents(0);
  const Dims b = c.Extents(1);
  if (a.empty() || b.empty() || (a.size() != b.size() && a.size() != 1 && b.size() != 1)) return {};
  Dims result;
  for (size_t i = 0; i < std::max(a.size(), b.size()); ++i) {
    const auto [left, right] = std::pair(a[i % a.size()], b[i % b.size()]);
    result.push_back(c.node.op == "Sub" ? left - right : c.node.op == "Mul" ? left * right : left + right);
  }
  return {c.FromExtents(result, c.x(0).rank() + c.x(1).rank() == 0)};
}

}  // namespace

Value OperatorCall::x(size_t index) const {
  node.Input(index);
  return inputs[index].value;
}

Dims OperatorCall::Extents(size_t index) const {
  node.Input(index);
  if (!inputs[index].extents) Refuse(Unsupported("its input ", index, " is computed from the data."));
  return inputs[index].extents.value_or(Dims());
}

Ints OperatorCall::Integers(size_t index) const {
  if (!AllKnown(Extents(index))) Refuse(Unsupported("its input ", index, " is no constant."));
  return Numbers(Extents(index));
}

int64_t OperatorCall::Integer(size_t index) const {
  if (Integers(index).size() != 1) Refuse(Corrupt("its input ", index, " is not one number."));
  return Integers(index)[0];
}

Flow OperatorCall::FromExtents(const Dims& extents, bool is_scalar) const {
  if (!is_scalar) return {.value = Pack(network.builder, extents), .extents = extents};
  if (extents.at(0).known()) return evaluator.Scalar(static_cast<double>(extents[0].number()), DType::kInt64);
  return {.value = ScalarOf(network.builder, extents[0], DType::kInt64), .extents = extents};
}

Flows TranslateOperator(const OperatorCall& call) {
  const OperatorEntry* entry = FindEntry(AllOperators(), call.node.op);
  return entry ? entry->translate(call) : OnExtents(call);
}

Strings KnownOperators() {
  Strings names = ArithmeticOperators();
  for (const OperatorEntry& entry : AllOperators()) names.emplace_back(entry.name);
  std::ranges::sort(names);
  names.erase(std::ranges::unique(names).begin(), names.end());
  return names;
}

}  // namespace onnx_resume::tf1
