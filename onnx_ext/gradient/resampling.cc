// Operators that take an image to another grid.
#include <algorithm>

#include "base/refusal.h"
#include "onnx_ext/gradient/rules.h"

namespace onnx_resume {
namespace {

using B = const Backward&;

// Every mode is linear and treats each axis by itself, so resizing an identity matrix gives the weights of an axis.
Value Unresize(B b) {
  if (b.input != 0) return {};
  if (b.node.Get<std::string>("coordinate_transformation_mode") == "tf_crop_and_resize" ||
      b.node.Get<std::string>("keep_aspect_ratio_policy", "stretch") != "stretch") {
    Refuse(Unsupported("it crops, or keeps the aspect ratio. Crop with Slice, and give the sizes themselves."));
  }
  GraphBuilder& builder = b.builder();
  const Ints axes = b.node.Get("axes", AxisRange(0, b.x.rank()));
  const Value scales = b.In(3) ? Value() : b.In(2);
  const Tensor* known_scales = scales ? builder.ConstantOf(scales) : nullptr;
  Attributes attributes = b.node.attributes;
  attributes.erase("axes");
  Value gradient = b.g;
  // ONNX Runtime copies a tensor whose shape stays, whatever the scales. So the matrix also grows along a spare axis.
  if (b.x.shape() == b.y.shape()) return gradient;
  for (int64_t i = 0; i < std::ssize(axes); ++i) {
    const int64_t axis = Axis(axes[i], b.x.rank());
    if (known_scales ? known_scales->ToDoubles().at(i) == 1 : !scales && b.x.shape()[axis] == b.y.shape()[axis])
      continue;
    const Dim from = DimOf(b.x, axis);
    const Dim to = DimOf(b.y, axis);
    const Value positions = Iota(builder, from);
    Values inputs = {
        ReshapeTo(Cast(Equal(Unsqueeze(positions, {1}), positions), b.x.dtype()), {1, from, 1, from}), {}, {}};
    if (known_scales) {
      inputs[2] = builder.Constant(
          Tensor::FromDoubles(DType::kFloat32, {4}, std::array<double, 4>{1, 1, 2, known_scales->ToDoubles().at(i)}));
    } else if (scales) {
      inputs[2] = Concat({Full(builder, {2}, 1), Full(builder, {1}, 2), Slice(scales, 0, i, i + 1)}, 0);
    } else {
      inputs.push_back(Pack(builder, {1, from, 2, to}));
    }
    const Value weights = ReshapeTo(Take(Emit("Resize", inputs, attributes), 2, 0), {from, to});
    gradient = MoveAxis(MatMul(MoveAxis(gradient, axis, -1), Transpose(weights, {1, 0})), -1, axis);
  }
  return gradient;
}

// Cuts the gradient into the blocks again.
Value UndoCol2Im(B b) {
  GraphBuilder& builder = b.builder();
  const Ints block = b.ConstantInts(2, "block sizes");
  const int64_t rank = std::ssize(block);
  const Ints strides = b.node.Get("strides", Ints(rank, 1));
  const Ints dilations = b.node.Get("dilations", Ints(rank, 1));
  const Ints pads = b.node.Get("pads", Ints(2 * rank, 0));
  Value blocks = Pad(b.g, 2, {pads.begin(), pads.begin() + rank}, {pads.begin() + rank, pads.end()});
  Ints order = AxisRange(0, 2 + 2 * rank);
  for (int64_t axis = rank - 1; axis >= 0; --axis) {
    const Dim places = (DimOf(blocks, 2 + axis) - (block[axis] - 1) * dilations.at(axis) - 1) / strides.at(axis) + 1;
    const Value offsets = Unsqueeze(Iota(builder, block[axis]) * static_cast<double>(dilations[axis]), {1});
    blocks = Emit("Gather", {blocks, offsets + Iota(builder, places) * static_cast<double>(strides[axis])},
                  {{"axis", 2 + axis}});
    order[2 + axis] = 2 + 2 * axis;
    order[2 + rank + axis] = 3 + 2 * axis;
  }
  return ReshapeTo(Transpose(blocks, order), DimsOf(b.x));
}

}  // namespace

std::vector<GradientRule> ResamplingGradients() { return {{"Col2Im", UndoCol2Im}, {"Resize", Unresize}}; }

}  // namespace onnx_resume
