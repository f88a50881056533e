// Convolutions and pooling.
#include <algorithm>

#include "converters/jaxpr/equation.h"
#include "onnx_ext/graph/window.h"

namespace onnx_resume::jaxpr {
namespace {

bool AreOnes(const Ints& numbers) { return numbers == Ints(numbers.size(), 1); }

// A convolution of an input with gaps is a transposed one with the mirrored kernel.
Value ConvolvedWithGaps(Value x, Value kernel, Window window, const Ints& spacing, const Dims& extents) {
  const Dims own = DimsOf(kernel);
  const Dims taps(own.begin() + 2, own.end());
  const Value grouped = ReshapeTo(kernel, Join({window.groups, own[0] / window.groups, own[1]}, taps));
  kernel = ReshapeTo(MoveAxis(grouped, 2, 1), Join({own[1] * window.groups, own[0] / window.groups}, taps));
  for (int64_t axis = 0; axis < std::ssize(taps); ++axis) {
    kernel = Reverse(kernel, 2 + axis);
    window.before[axis] = Dim(window.Reach(axis) - 1) - window.before[axis];
  }
  window.strides = spacing;
  return ConvolveTransposed(x, kernel, window, extents);
}

Value Convolution(E e) {
  const Json& orders = e.Param("dimension_numbers");
  Value x = Transpose(ToFloat(e.x), orders.at(0));
  const Value kernel = Transpose(ToFloat(e.in[1]), orders.at(1));
  const Shape taps = kernel.shape();
  if (e.Int("batch_group_count") != 1 || x.rank() < 3 || x.rank() > 5 || !IsStatic(taps))
    Refuse(Unsupported("it needs one to three spatial axes, a kernel of a fixed size, and no batch groups."));
  Window window{.size = {taps.begin() + 2, taps.end()},
                .strides = e.IntList("window_strides"),
                .dilations = e.IntList("rhs_dilation"),
                .groups = e.Int("feature_group_count")};
  for (const Json& amounts : e.Param("padding")) {
    window.before.push_back(e.ExtentOf(amounts.at(0)));
    window.after.push_back(e.ExtentOf(amounts.at(1)));
  }
  const Ints order = orders.at(2);
  const Ints spacing = e.IntList("lhs_dilation");
  if (!AreOnes(spacing) && AreOnes(window.strides)) {
    Dims extents;
    for (size_t i = 2; i < order.size(); ++i) extents.push_back(e.dims().at(order[i]));
    return Transpose(ConvolvedWithGaps(x, kernel, window, spacing, extents), Inverse(order));
  }
  for (int64_t axis = 2; const int64_t each : spacing)
    x = Spread(x, axis++, each - 1, e.builder.Constant(0, x.dtype()));
  return Transpose(Convolve(x, kernel, window), Inverse(order));
}

Value Pooled(E e) {
  const bool sums = e.op() == "reduce_window_sum";
  const bool is_least = e.op() == "reduce_window_min";
  if (!AreOnes(e.IntList("base_dilation"))) Refuse(Unsupported("pooling over a dilated input is not supported."));
  Window window;
  Ints moving;
  for (int64_t axis = 0; axis < e.x.rank(); ++axis) {
    const Json& amounts = e.Param("padding").at(axis);
    if (e.Param("window_dimensions").at(axis) == 1 && e.Param("window_strides").at(axis) == 1 && amounts[0] == 0 &&
        amounts[1] == 0)
      continue;
    if (!e.Param("window_dimensions")[axis].is_number()) Refuse(Unsupported("it needs a window of a fixed size."));
    moving.push_back(axis);
    window.size.push_back(e.Param("window_dimensions")[axis]);
    window.strides.push_back(e.Param("window_strides")[axis]);
    window.dilations.push_back(e.Param("window_dilation").at(axis));
    window.before.push_back(e.ExtentOf(amounts[0]));
    window.after.push_back(e.ExtentOf(amounts[1]));
  }
  if (moving.empty()) return e.x;
  if (moving.size() > 3 || (sums && !AreOnes(window.dilations)))
    Refuse(Unsupported("pooling is supported over up to three axes, and sums only over windows without dilation."));
  const Ints still = AxesExcept(e.x.rank(), moving);
  Value x = Transpose(ToFloat(is_least ? -e.x : e.x), Joined(still, moving));
  if (still.size() != 2) x = ReshapeTo(x, Join({Product(DimsAt(e.x, still)), 1}, DimsAt(e.x, moving)));
  Attributes attributes = {{"kernel_shape", window.size}, {"strides", window.strides}};
  if (!sums) attributes["dilations"] = window.dilations;
  const auto is_narrow = [&](Dim pad) {
    return pad.known() && pad.number() >= 0 && pad.number() < std::ranges::min(window.size);
  };
  if (!sums && std::ranges::all_of(window.Pads(), is_narrow)) {
    attributes["pads"] = Numbers(window.Pads());
  } else {
    x = Pad(x, 2, window.before, window.after, sums ? 0 : -INFINITY);
  }
  x = sums ? Emit("AveragePool", {x}, attributes) * static_cast<double>(ElementCount(window.size))
           : Emit("MaxPool", {x}, attributes);
  if (still.size() != 2) x = ReshapeTo(x, Join(DimsAt(e.x, still), DimsOf(x, 2, x.rank())));
  return Transpose(is_least ? -x : x, Inverse(Joined(still, moving)));
}

}  // namespace

Table WindowPrimitives() {
  return {{"conv_general_dilated", Convolution}, {"reduce_window_max reduce_window_min reduce_window_sum", Pooled}};
}

}  // namespace onnx_resume::jaxpr
