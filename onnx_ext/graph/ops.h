// Operators beyond the algebra, for values of a GraphBuilder. Layers and gradients are written with these.
#pragma once

#include <string>
#include <vector>

#include "onnx_ext/graph/builder.h"

namespace onnx_resume {

// A default-domain node with one output. The first input must be present.
Value Emit(const std::string& op, const Values& inputs, Attributes attributes = {});

// The node that gives `value`, if it is that default-domain operator.
const BuiltNode* MadeBy(Value value, std::string_view op);
// What `x` was before any Reshape.
Value Unreshaped(Value x);

// An extent: a number, or an int64 tensor of the shape [1] if it is known only at run time.
class Dim {
 public:
  Dim(int64_t number) : number_(number) {}  // NOLINT(google-explicit-constructor)
  explicit Dim(Value value) : value_(value) {}

  bool known() const { return !value_; }
  int64_t number() const { return number_; }
  Value In(GraphBuilder& builder) const { return value_ ? value_ : builder.Constant(Ints{number_}); }

  friend Dim operator+(Dim a, Dim b) { return Combine(Op::kAdd, a, b); }
  friend Dim operator-(Dim a, Dim b) { return Combine(Op::kSub, a, b); }
  friend Dim operator*(Dim a, Dim b) { return Combine(Op::kMul, a, b); }
  friend Dim operator/(Dim a, Dim b) { return Combine(Op::kDiv, a, b); }
  Dim AtLeast(Dim floor) const { return Combine(Op::kMax, *this, floor); }

 private:
  static Dim Combine(Op op, Dim a, Dim b);

  int64_t number_ = 0;
  Value value_;
};
using Dims = std::vector<Dim>;

// An axis counted from the front. Refuses one that `rank` does not have.
int64_t Axis(int64_t axis, int64_t rank);
Ints AxisRange(int64_t begin, int64_t end);

Dim DimOf(Value x, int64_t axis);
Dims DimsOf(Value x);
Dims DimsOf(Value x, int64_t begin, int64_t end);
Dims Join(Dims first, const Dims& second);
Dim Product(const Dims& dims);
bool AllKnown(const Dims& dims);
Ints Numbers(const Dims& known);
Value Pack(GraphBuilder& builder, const Dims& dims);
// A scalar of the type `dtype`.
Value ScalarOf(GraphBuilder& builder, Dim dim, DType dtype);
// 0 to count - 1, as int64.
Value Iota(GraphBuilder& builder, Dim count);

Value ReshapeTo(Value x, const Dims& dims);
Value ExpandTo(Value x, const Dims& dims);
Value Full(GraphBuilder& builder, const Dims& dims, double value, DType dtype = DType::kFloat32);
inline Value FullLike(Value x, double value) { return Full(BuilderOf(x), DimsOf(x), value, x.dtype()); }
Value Unsqueeze(Value x, const Ints& axes);
Value Squeeze(Value x, const Ints& axes);
Value MoveAxis(Value x, int64_t from, int64_t to);
Value Concat(const Values& parts, int64_t axis);
Value Slice(Value x, int64_t axis, Dim begin, Dim end, int64_t step = 1);
Value Reverse(Value x, int64_t axis);
// Each item along `axis`, that many times in a row.
Value RepeatEach(Value x, int64_t axis, Dim times);
Value Take(Value x, int64_t axis, int64_t index);
// Pads the axes from `first_axis` on. A negative amount crops.
Value Pad(Value x, int64_t first_axis, const Dims& before, const Dims& after, double fill = 0);
// The reverse of Gather: item i of `updates` along `axis` is added at indices[i] of an axis of length `extent`.
Value ScatterAdd(Value updates, int64_t axis, Value indices, Dim extent);

// ReduceMean, ReduceMax and the like, at any opset.
Value Reduce(const std::string& op, Value x, const Ints& axes, bool keep_axes = false);
inline Value Mean(Value x, const Ints& axes, bool keep_axes = false) {
  return Reduce("ReduceMean", x, axes, keep_axes);
}

inline Value Relu(Value x) { return Emit("Relu", {x}); }
inline Value Sigmoid(Value x) { return Emit("Sigmoid", {x}); }
inline Value Tanh(Value x) { return Emit("Tanh", {x}); }
inline Value Softplus(Value x) { return Emit("Softplus", {x}); }
inline Value Softmax(Value x, int64_t axis = -1) { return Emit("Softmax", {x}, {{"axis", axis}}); }
inline Value LogSoftmax(Value x, int64_t axis = -1) { return Emit("LogSoftmax", {x}, {{"axis", axis}}); }
inline Value Einsum(const std::string& equation, const Values& inputs) {
  return Emit("Einsum", inputs, {{"equation", equation}});
}
// The subscripts of the inputs and, last, of the output, with "..." spelled out in unused letters.
Strings EinsumSubscripts(const Node& node, const Values& inputs);
Value StopGradient(Value x);

// A vector with a value for each channel, shaped to broadcast over [batch, channels, spatial...] of `rank` axes.
inline Value PerChannel(Value vector, int64_t rank) { return Unsqueeze(vector, AxisRange(1, rank - 1)); }

// The mean and the biased variance of each channel of [batch, channels, spatial...].
struct Moments {
  Value mean;
  Value variance;
};
Moments ChannelMoments(Value x);
Value NormalizeChannels(Value x, const Moments& moments, Value scale, Value bias, double epsilon);

}  // namespace onnx_resume
