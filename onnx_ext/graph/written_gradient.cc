#include "onnx_ext/graph/written_gradient.h"

#include <algorithm>

namespace onnx_resume {
namespace {

Value Marked(const char* op, const Values& inputs) {
  GraphBuilder& builder = BuilderOf(inputs[0]);
  return builder.Add({op, kOwnDomain}, inputs, {builder.TypeOf(inputs[0])})[0];
}

// A backward function takes all its cotangents at once, so several results travel as one vector.
Value Packed(const Values& results) {
  Values flat = results;
  for (Value& each : flat) each = results.size() == 1 ? each : ReshapeTo(each, {Product(DimsOf(each))});
  return StopGradient(Concat(flat, 0));
}

Values Unpacked(Value packed, const Values& like) {
  if (like.size() == 1) return {packed};
  Values parts;
  for (Dim end = 0; const Value each : like) {
    const Dim begin = std::exchange(end, end + Product(DimsOf(each)));
    parts.push_back(ReshapeTo(Slice(packed, 0, begin, end), DimsOf(each)));
  }
  return parts;
}

}  // namespace

Values Cotangents(const Values& results) { return Unpacked(Marked("Cotangent", {Packed(results)}), results); }

Values WithGradients(const Values& results, const Values& inputs, const Values& gradients) {
  Value packed = Packed(results);
  const Value cotangent = Marked("Cotangent", {packed});
  for (size_t i = 0; i < inputs.size(); ++i)
    packed = Marked("WithGradient", {packed, cotangent, inputs[i], StopGradient(gradients.at(i))});
  return Unpacked(packed, results);
}

Value WrittenGradient(const BuiltNode& node, Value upstream) {
  GraphBuilder& builder = BuilderOf(upstream);
  const Value cotangent = node.in.at(1);
  const Value gradient = node.in.at(3);
  // No older node can read the placeholder.
  absl::flat_hash_set<int> newer;
  for (Values pending = {gradient}; !pending.empty();) {
    const int producer = pending.back() ? builder.ProducerOf(pending.back()) : -1;
    pending.pop_back();
    if (producer > builder.ProducerOf(cotangent) && newer.insert(producer).second)
      std::ranges::copy(builder.node(producer).in, std::back_inserter(pending));
  }
  std::vector<int> nodes(newer.begin(), newer.end());
  std::ranges::sort(nodes);
  absl::flat_hash_map<int, Value> replaced = {{cotangent.id(), upstream}, {gradient.id(), gradient}};
  builder.Replay(nodes, replaced);
  return replaced[gradient.id()];
}

}  // namespace onnx_resume
