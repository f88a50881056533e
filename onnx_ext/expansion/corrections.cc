#include "onnx_ext/expansion/corrections.h"

#include <algorithm>
#include <optional>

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

// The last window of an axis under ceil_mode.
struct LastWindow {
  Dim is_kept;   // 0 if it would start in the padding at the end. Before opset 22, ONNX counts it all the same.
  Dim overhang;  // How far it reaches beyond the padding, if it is kept.
};

LastWindow LastWindowOf(const Window& window, int64_t axis, Value x) {
  const int64_t stride = window.strides[axis];
  const Dim end = DimOf(x, axis + 2) + window.before[axis];
  const Dim room = end + window.after[axis] - window.Reach(axis);
  const Dim start = (room + (stride - 1)) / stride * stride;
  const Dim is_kept = (Dim(1) - (start + 1 - end).AtLeast(0)).AtLeast(0);
  return {is_kept, (start - room) * is_kept};
}

// What hangs over never counts, although the padding may.
Values CeiledAveragePool(const Node& node, Value x) {
  const std::optional<Window> found = WindowOfPool(node, x);
  if (!found || node.Get<std::string>("auto_pad").starts_with("SAME")) return {};
  const Window& window = *found;
  Dims overhang;
  for (int64_t axis = 0; axis < x.rank() - 2; ++axis) overhang.push_back(LastWindowOf(window, axis, x).overhang);
  Attributes plain = node.attributes;
  for (const char* key : {"auto_pad", "ceil_mode", "count_include_pad", "pads"}) plain.erase(key);
  const auto mean_of = [&](Value values, double fill) {
    return Emit("AveragePool",
                {Pad(Pad(values, 2, window.before, window.after, fill), 2, Dims(overhang.size(), 0), overhang)}, plain);
  };
  const Value ones = Full(BuilderOf(x), Join({1, 1}, DimsOf(x, 2, x.rank())), 1, x.dtype());
  return {mean_of(x, 0) / mean_of(ones, node.Int("count_include_pad") != 0 ? 1 : 0)};
}

// ONNX Runtime fuses a Transpose into the product, and then misreads a vector.
Value ProductWithVector(Value a, Value b) {
  const Value product = MatMul(Unsqueeze(a, Ints(a.rank() == 1, 0)), Unsqueeze(b, Ints(b.rank() == 1, 1)));
  return Squeeze(Squeeze(product, Ints(a.rank() == 1, -2)), Ints(b.rank() == 1, -1));
}

}  // namespace

Node WithPlainPads(Node node, Value x) {
  const auto auto_pad = node.Get<std::string>("auto_pad");
  std::optional<Window> window = WindowOfPool(node, x);
  if (!window) return node;
  const bool is_dilated_same = auto_pad.starts_with("SAME") && ElementCount(window->dilations) > 1;
  if (!is_dilated_same && node.Int("ceil_mode") == 0) return node;
  const Dims extents = DimsOf(x, 2, x.rank());
  if (!AllKnown(extents)) return node;
  if (auto_pad.starts_with("SAME")) {
    window->PadSame(extents, auto_pad == "SAME_LOWER");
  } else {
    bool has_idle_window = false;
    for (int64_t axis = 0; axis < std::ssize(extents); ++axis) {
      const LastWindow last = LastWindowOf(*window, axis, x);
      has_idle_window |= last.is_kept.number() == 0;
      window->after[axis] = window->after[axis] + last.overhang;
    }
    if (!has_idle_window && node.op != "LpPool") return node;
  }
  node.attributes.erase("auto_pad");
  node.attributes.erase("ceil_mode");
  node.attributes["pads"] = Numbers(window->Pads());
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
  if (node.op == "MatMul" && HasRank(inputs.at(1)) && (inputs[0].rank() == 1 || inputs[1].rank() == 1))
    return {ProductWithVector(inputs[0], inputs[1])};
  if (node.op == "AveragePool" && node.Int("ceil_mode") != 0) return CeiledAveragePool(node, inputs[0]);
  if (!NeedsExpansion(node, inputs)) return {};
  return At(node.Label(), [&] { return FindEntry(Expansions(), node.op)->expand(node, inputs); });
}

}  // namespace onnx_resume
