#include "onnx_ext/expansion/sequences.h"

#include "onnx_ext/graph/ops.h"

namespace onnx_resume {

Sequences::Items Sequences::Items::Of(const Values& values) {
  return {[values](int64_t index) { return values.at(index); }, std::ssize(values)};
}

Values Sequences::Items::All() const {
  Values values;
  for (int64_t index = 0; index < length.value_or(0); ++index) values.push_back(at(index));
  return values;
}

std::optional<Sequences::Items> Sequences::Split(const Node& node, const Values& inputs) const {
  const Value x = inputs.at(0);
  const Value sizes = inputs.size() > 1 ? inputs[1] : Value();
  const int64_t axis = Axis(node.Int("axis"), x.rank());
  const Dim extent = DimOf(x, axis);
  if (sizes && sizes.rank() == 1) {
    if (!IsStatic(sizes.shape())) return std::nullopt;
    return Items::Of(builder_.Add({.op = "Split", .outputs = Strings(sizes.shape()[0]), .attributes = {{"axis", axis}}},
                                  {x, Cast(sizes, DType::kInt64)}));
  }
  const Tensor* constant = sizes ? builder_.ConstantOf(sizes) : nullptr;
  const Dim size = !sizes     ? 1
                   : constant ? Dim(constant->ToInts().at(0))
                              : Dim(Unsqueeze(Cast(sizes, DType::kInt64), {0}));
  const bool squeezes = !sizes && node.Int("keepdims", 1) == 0;
  Items items{[=](int64_t index) {
    return squeezes ? Take(x, axis, index) : Slice(x, axis, size * index, size * (index + 1));
  }};
  if (extent.known() && size.known()) items.length = ((extent + size - 1) / size).number();
  return items;
}

Value Sequences::Remember(const Node& node, const Values& inputs, const std::optional<Items>& items) {
  const Value handle = builder_.Add({node.op, "", {}, node.outputs, node.attributes}, inputs, {TensorType{}})[0];
  if (items) known_[handle.id()] = *items;
  return handle;
}

Value Sequences::Resolve(const Node& node, const Values& inputs) {
  if (!node.domain.empty() || node.op.find("Sequence") == std::string::npos) return {};
  if (node.op == "SplitToSequence") return Remember(node, inputs, Split(node, inputs));
  if (node.op == "SequenceConstruct" || node.op == "SequenceEmpty") return Remember(node, inputs, Items::Of(inputs));
  if (!known_.contains(inputs.at(0).id())) return {};
  const Items items = known_[inputs[0].id()];
  const size_t position_input = node.op == "SequenceInsert" ? 2 : 1;
  std::optional<int64_t> position;
  if (inputs.size() > position_input && inputs[position_input]) {
    const Tensor* constant = builder_.ConstantOf(inputs[position_input]);
    if (!constant || (constant->Item() < 0 && !items.length)) return {};
    position = constant->ToInts()[0] + (constant->Item() < 0 ? items.length.value_or(0) : 0);
  }
  if (node.op == "SequenceAt" && position) return items.at(*position);
  if (!items.length) return {};
  if (node.op == "SequenceLength") return builder_.Constant(static_cast<double>(*items.length), DType::kInt64);
  Values all = items.All();
  if (node.op == "ConcatFromSequence") {
    for (Value& item : all) item = node.Int("new_axis") != 0 ? Unsqueeze(item, {node.Int("axis")}) : item;
    return Concat(all, node.Int("axis"));
  }
  if (node.op != "SequenceInsert") return {};
  all.insert(all.begin() + Axis(position.value_or(*items.length), *items.length + 1), inputs.at(1));
  return Remember(node, inputs, Items::Of(all));
}

}  // namespace onnx_resume
