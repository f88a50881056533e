#include "onnx_ext/expansion/corrections.h"

#include <algorithm>

#include "base/registry.h"
#include "onnx_ext/expansion/expansions.h"
#include "onnx_ext/graph/window.h"

namespace onnx_resume {
namespace {

bool HasRank(Value x) { return x && BuilderOf(x).TypeOf(x).shape; }

// ONNX Runtime fuses it with an addition before it, and then knows only one output, over the last axis.
bool IsUnusualLayerNormalization(const Node& node, const Values& inputs) {
  const auto is_vector = [](Value each) { return !each || (HasRank(each) && each.rank() == 1); };
  return std::ranges::count(node.outputs, "") + 1 < std::ssize(node.outputs) ||
         Axis(node.Int("axis", -1), inputs[0].rank()) != inputs[0].rank() - 1 ||
         !std::all_of(inputs.begin() + 1, inputs.end(), is_vector);
}

bool NeedsExpansion(const Node& node, const Values& inputs) {
  if (node.op == "LayerNormalization") return IsUnusualLayerNormalization(node, inputs);
  if (node.op == "RNN" || node.op == "GRU" || node.op == "LSTM") return node.Int("layout") != 0;
  static const Strings always = {"Attention",      "GlobalLpPool", "LpNormalization",
                                 "LpPool",         "MaxUnpool",    "MeanVarianceNormalization",
                                 "ReverseSequence"};
  return std::ranges::count(always, node.op) > 0;
}

// The last window may hang over the padding. What hangs over never counts, although the padding may.
Values CeiledAveragePool(const Node& node, Value x) {
  Window window{.size = node.Get<Ints>("kernel_shape")};
  const auto rank = std::ssize(window.size);
  window.strides = node.Get("strides", Ints(rank, 1));
  window.dilations = node.Get("dilations", Ints(rank, 1));
  const Ints pads = node.Get("pads", Ints(2 * rank, 0));
  if (x.rank() != rank + 2 || !AllKnown(DimsOf(x, 2, x.rank())) || std::ssize(pads) != 2 * rank ||
      std::ssize(window.strides) != rank || std::ssize(window.dilations) != rank ||
      node.Get<std::string>("auto_pad").starts_with("SAME") ||
      std::ranges::any_of(window.strides, [](int64_t stride) { return stride < 1; }))
    return {};
  const Dims before(pads.begin(), pads.begin() + rank);
  const Dims after(pads.begin() + rank, pads.end());
  Dims overhang;
  for (int64_t axis = 0; axis < rank; ++axis) {
    const int64_t stride = window.strides[axis];
    const int64_t end = DimOf(x, axis + 2).number() + pads[axis];
    const int64_t room = end + pads[rank + axis] - window.Reach(axis);
    const int64_t last_start = (room + stride - 1) / stride * stride;
    overhang.emplace_back(last_start < end ? last_start - room : 0);
  }
  Attributes plain = node.attributes;
  for (const char* key : {"auto_pad", "ceil_mode", "count_include_pad", "pads"}) plain.erase(key);
  const auto mean_of = [&](Value values, double fill) {
    return Emit("AveragePool", {Pad(Pad(values, 2, before, after, fill), 2, Dims(rank, 0), overhang)}, plain);
  };
  const Value ones = Full(BuilderOf(x), Join({1, 1}, DimsOf(x, 2, x.rank())), 1, x.dtype());
  return {mean_of(x, 0) / mean_of(ones, node.Int("count_include_pad") != 0 ? 1 : 0)};
}

}  // namespace

Node WithPlainPads(Node node, Value x) {
  const auto auto_pad = node.Get<std::string>("auto_pad");
  Window window{.size = node.Get<Ints>("kernel_shape")};
  const size_t rank = window.size.size();
  window.strides = node.Get("strides", Ints(rank, 1));
  window.dilations = node.Get("dilations", Ints(rank, 1));
  Ints pads = node.Get("pads", Ints(2 * rank, 0));
  const bool is_dilated_same = auto_pad.starts_with("SAME") && ElementCount(window.dilations) > 1;
  if ((!is_dilated_same && node.Int("ceil_mode") == 0) || x.rank() != std::ssize(window.size) + 2 ||
      window.strides.size() != rank || window.dilations.size() != rank || pads.size() != 2 * rank ||
      std::ranges::any_of(window.strides, [](int64_t stride) { return stride < 1; }))
    return node;
  const Dims extents = DimsOf(x, 2, x.rank());
  if (!AllKnown(extents)) return node;
  if (auto_pad.starts_with("SAME")) {
    window.PadSame(extents, auto_pad == "SAME_LOWER");
    pads = Numbers(window.Pads());
  } else {
    bool has_idle_window = false;
    for (size_t axis = 0; axis < rank; ++axis) {
      const int64_t stride = window.strides[axis];
      const int64_t room = extents[axis].number() + pads[axis] + pads[rank + axis] - window.Reach(axis);
      const int64_t last_start = (room + stride - 1) / stride * stride;
      // A window that would start in the padding at the end is left out, but before opset 22 ONNX counts it.
      const bool is_idle = last_start >= extents[axis].number() + pads[axis];
      has_idle_window |= is_idle;
      if (is_idle || last_start == room) continue;
      pads[rank + axis] += last_start - room;
    }
    if (!has_idle_window && node.op != "LpPool") return node;
  }
  node.attributes.erase("auto_pad");
  node.attributes.erase("ceil_mode");
  node.attributes["pads"] = pads;
  return node;
}

Values Corrected(const Node& node, const Values& inputs) {
  if (!node.domain.empty() || inputs.empty() || !HasRank(inputs[0])) return {};
  if (node.op.starts_with("Scatter")) {
    // ONNX Runtime takes one that it does not know for "none".
    static const Strings known = {"none", "add", "mul", "max", "min"};
    if (const auto reduction = node.Get<std::string>("reduction", "none"); std::ranges::count(known, reduction) == 0)
      Refuse(Unsupported(node.Label(), " has the reduction '", reduction, "'. Use add, mul, max or min."));
  }
  if (node.op == "AveragePool" && node.Int("ceil_mode") != 0) return CeiledAveragePool(node, inputs[0]);
  if (!NeedsExpansion(node, inputs)) return {};
  return At(node.Label(), [&] { return FindEntry(Expansions(), node.op)->expand(node, inputs); });
}

}  // namespace onnx_resume
