// Operators that move or repeat elements.
#include <algorithm>

#include "onnx_ext/gradient/rules.h"

namespace onnx_resume {
namespace {

using B = const Backward&;

Value Unreshape(B b) { return ReshapeTo(b.g, DimsOf(b.x)); }

Value Untranspose(B b) {
  Ints reversed = AxisRange(0, b.x.rank());
  std::ranges::reverse(reversed);
  const Ints permutation = b.node.Get("perm", reversed);
  Ints inverse(permutation.size());
  for (int64_t i = 0; i < std::ssize(permutation); ++i) inverse.at(permutation[i]) = i;
  // A product can give its result transposed for nothing.
  if (const int producer = b.builder().ProducerOf(b.g); producer >= 0 && inverse == Ints{1, 0}) {
    if (const BuiltNode& product = b.builder().node(producer); product.Is("", "Gemm") && product.in.size() == 2) {
      return Emit("Gemm", {product.in[1], product.in[0]},
                  {{"alpha", product.Get("alpha", 1.0F)},
                   {"transA", 1 - product.Int("transB")},
                   {"transB", 1 - product.Int("transA")}});
    }
  }
  return Transpose(b.g, inverse);
}

Value Unconcat(B b) {
  const int64_t axis = b.node.Int("axis");
  Dim begin = 0;
  for (size_t earlier = 0; earlier < b.input; ++earlier) begin = begin + DimOf(b.In(earlier), axis);
  return Slice(b.g, axis, begin, begin + DimOf(b.x, axis));
}

Value Unsplit(B b) {
  Values parts = b.gradients;
  for (size_t i = 0; i < parts.size(); ++i) parts[i] = parts[i] ? parts[i] : FullLike(b.node.out[i], 0);
  return Concat(parts, b.node.Int("axis"));
}

// Slicing the positions in the same way tells where each element came from.
Value Unslice(B b) {
  GraphBuilder& builder = b.builder();
  const Ints axes = b.In(3) ? b.ConstantInts(3, "axes") : AxisRange(0, b.In(1).shape().at(0));
  const Ints steps = b.In(4) ? b.ConstantInts(4, "steps") : Ints(axes.size(), 1);
  const Tensor* starts = builder.ConstantOf(b.In(1));
  Value gradient = b.g;
  for (int64_t i = 0; i < std::ssize(axes); ++i) {
    const int64_t axis = Axis(axes[i], b.x.rank());
    const Dim extent = DimOf(b.x, axis);
    if (const int64_t start = starts ? starts->ToInts().at(i) : -1; steps[i] == 1 && start >= 0 && extent.known()) {
      const Dim before = std::min(start, extent.number());
      gradient = Pad(gradient, axis, {before}, {extent - before - DimOf(b.y, axis)});
    } else {
      const auto bound = [&](size_t input) { return Cast(Slice(b.In(input), 0, i, i + 1), DType::kInt64); };
      const Value positions = Emit("Slice", {Iota(builder, extent), bound(1), bound(2), builder.Constant(Ints{0}),
                                             builder.Constant(Ints{steps[i]})});
      gradient = ScatterAdd(gradient, axis, positions, extent);
    }
  }
  return gradient;
}

Value Unpad(B b) {
  GraphBuilder& builder = b.builder();
  const Value pads = b.In(1);
  const auto mode = b.node.Get<std::string>("mode", "constant");
  if (mode == "constant") {
    Values inputs = {b.g, pads};
    if (const Tensor* known = builder.ConstantOf(pads)) {
      Ints negated = known->ToInts();
      std::ranges::transform(negated, negated.begin(), std::negate<>());
      inputs[1] = builder.Constant(negated);
    } else {
      inputs[1] = -pads;
    }
    if (b.In(3)) inputs.insert(inputs.end(), {Value(), b.In(3)});
    const Value inside = ReshapeTo(Emit("Pad", inputs), DimsOf(b.In(0)));
    return b.input == 0 ? inside : ReshapeTo(Sum(b.g) - Sum(inside), DimsOf(b.x));
  }
  if (b.input != 0) return {};
  const Ints axes = b.In(3) ? b.ConstantInts(3, "axes") : AxisRange(0, b.x.rank());
  Value gradient = b.g;
  for (int64_t i = 0; i < std::ssize(axes); ++i) {
    const int64_t axis = Axis(axes[i], b.x.rank());
    const Value amounts = Emit("Gather", {pads, builder.Constant(Ints{i, i + std::ssize(axes)})});
    const Value positions = Emit("Pad", {Iota(builder, DimOf(b.x, axis)), amounts}, {{"mode", mode}});
    gradient = ScatterAdd(gradient, axis, positions, DimOf(b.x, axis));
  }
  return gradient;
}

Value Untile(B b) {
  Dims split;
  Ints copies;
  for (int64_t axis = 0; axis < b.x.rank(); ++axis) {
    copies.push_back(2 * axis);
    split = Join(split, {DimOf(b.y, axis) / DimOf(b.x, axis), DimOf(b.x, axis)});
  }
  return Sum(ReshapeTo(b.g, split), copies);
}

Value UndoDepthToSpace(B b) {
  const int64_t block = b.node.Int("blocksize");
  const Value split = ReshapeTo(b.g, Join(DimsOf(b.y, 0, 2), {DimOf(b.x, 2), block, DimOf(b.x, 3), block}));
  const bool channel_first = b.node.Get<std::string>("mode") == "CRD";
  return ReshapeTo(Transpose(split, channel_first ? Ints{0, 1, 3, 5, 2, 4} : Ints{0, 3, 5, 1, 2, 4}), DimsOf(b.x));
}

// For an operator that is its own transpose.
Value Repeat(B b) {
  Values inputs = b.node.in;
  inputs[0] = b.g;
  return Emit(b.node.op, inputs, b.node.attributes);
}

}  // namespace

std::vector<GradientRule> LayoutGradients() {
  return {
      {"Concat", Unconcat},
      {"Expand", [](B b) { return Unbroadcast(b.g, b.x, b.y.shape()); }},
      {"Flatten", Unreshape},
      {"DepthToSpace", UndoDepthToSpace},
      {"SpaceToDepth", [](B b) { return Emit("DepthToSpace", {b.g}, b.node.attributes); }},
      {"Trilu", Repeat},
      {"Pad", Unpad},
      {"Reshape", Unreshape},
      {"Slice", Unslice},
      {"Split", Unsplit},
      {"Squeeze", Unreshape},
      {"Tile", Untile},
      {"Transpose", Untranspose},
      {"Unsqueeze", Unreshape},
  };
}

}  // namespace onnx_resume
