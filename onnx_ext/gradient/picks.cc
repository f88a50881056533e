#include "onnx_ext/gradient/picks.h"

#include <utility>

namespace onnx_resume {

Value AddElementsAt(Value start, Value indices, Value updates, int64_t axis) {
  return Emit("ScatterElements", {start, indices, updates}, {{"axis", axis}, {"reduction", "add"}});
}

Value LogSoftmaxOfPicks(Value y, Value gradient, int64_t axis) {
  GraphBuilder& builder = BuilderOf(y);
  axis = Axis(axis, y.rank());
  const BuiltNode* picks = MadeBy(gradient, "ScatterElements");
  if (!picks || !picks->in[0].Is(FullLike(y, 0)) || picks->Get<std::string>("reduction") != "add" ||
      Axis(picks->Int("axis"), y.rank()) != axis)
    return {};
  const Value indices = picks->in[1];
  Dims rows = DimsOf(y);
  const Dim classes = std::exchange(rows[axis], 1);
  const auto for_each_row = [&](Value terms) {
    return AddElementsAt(Full(builder, rows, 0, y.dtype()), indices * 0, terms, axis);
  };
  const Value total = for_each_row(picks->in[2]);
  const Value spread = Exp(y) * -total;
  const Value result = AddElementsAt(spread, indices, picks->in[2], axis);

  // A comparison joins the fused loop, where a scatter would copy its result.
  constexpr int64_t kMostWholeFloats = 1 << 24;
  if (y.dtype() == DType::kFloat32 && indices.shape()[axis] == 1 && classes.known() && classes.number() > 0 &&
      classes.number() <= kMostWholeFloats) {
    const Value picked = for_each_row(ToFloat(Mod(indices, static_cast<double>(classes.number()))));
    const Value places = Unsqueeze(ToFloat(Iota(builder, classes)), AxisRange(1, y.rank() - axis));
    const Value compared = spread + Where(Equal(places, picked), total, 0);
    builder.SetShortcut(result, compared);
  }
  return result;
}

}  // namespace onnx_resume
