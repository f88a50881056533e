// Reductions, running totals, sorting and matrix products.
#include "converters/jaxpr/equation.h"

namespace onnx_resume::jaxpr {
namespace {

Value Numeric(Value x) { return x.dtype() == DType::kBool ? ToFloat(x) : x; }

std::function<Outputs(E)> ReducedBy(const char* op) {
  return [op](E e) {
    if (e.dtype() == DType::kInt64 && (e.op() == "reduce_and" || e.op() == "reduce_or"))
      Refuse(Unsupported("this reduction is supported only for bools."));
    return Reduce(op, Numeric(e.x), e.IntList("axes"));
  };
}

Value PlaceOfExtreme(E e) {
  return Emit(e.op() == "argmax" ? "ArgMax" : "ArgMin", {Numeric(e.x)},
              {{"axis", e.IntList("axes").at(0)}, {"keepdims", int64_t{0}}});
}

Value RunningTotal(E e) {
  const int64_t axis = e.Int("axis");
  const bool is_reversed = e.Param("reverse") == true;
  if (e.op() == "cumsum") {
    return Emit("CumSum", {e.x, e.builder.Constant(static_cast<double>(axis), DType::kInt64)},
                {{"reverse", int64_t{is_reversed}}});
  }
  const auto combined = [op = e.op()](Value a, Value b) {
    if (op == "cumprod") return a * b;
    if (op == "cumlogsumexp") return Where(Less(a, b), b + Softplus(a - b), a + Softplus(b - a));
    return op == "cummax" ? Max(a, b) : Min(a, b);
  };
  const int64_t length = e.x.shape()[axis];
  if (length < 0) Refuse(Unsupported("it needs an axis of a fixed length."));
  Value total = is_reversed ? Reverse(e.x, axis) : e.x;
  for (int64_t by = 1; by < length; by *= 2) {
    total = Concat(
        {Slice(total, axis, 0, by), combined(Slice(total, axis, 0, length - by), Slice(total, axis, by, length))},
        axis);
  }
  return is_reversed ? Reverse(total, axis) : total;
}

Values TopOf(Value x, int64_t axis, Dim count, bool largest) {
  GraphBuilder& builder = BuilderOf(x);
  const Node node{.op = "TopK", .outputs = {"", ""}, .attributes = {{"axis", axis}, {"largest", int64_t{largest}}}};
  Values top = builder.Add(node, {Numeric(x), count.In(builder)});
  Dims dims = DimsOf(x);
  dims[axis] = count;
  for (Value& each : top) each = ReshapeTo(each, dims);
  return top;
}

// By the least significant key first.
Values Sorted(E e) {
  Values operands = e.in;
  for (int64_t key = e.Int("num_keys") - 1; key >= 0; --key) {
    const Value order = SortingOrder(operands[key], e.Int("dimension"));
    for (Value& each : operands) each = Emit("GatherElements", {each, order}, {{"axis", e.Int("dimension")}});
  }
  return operands;
}

Value MatrixProduct(E e) {
  const Json& numbers = e.Param("dimension_numbers");
  const Value left = Cast(e.x, e.dtype());
  const Value right = Cast(e.in[1], e.dtype());
  const std::array<Ints, 2> summed = {numbers.at(0).at(0), numbers[0].at(1)};
  const std::array<Ints, 2> paired = {numbers.at(1).at(0), numbers[1].at(1)};
  const Ints rows = AxesExcept(left.rank(), summed[0], paired[0]);
  const Ints columns = AxesExcept(right.rank(), summed[1], paired[1]);
  Value a = Transpose(Numeric(left), Joined(Joined(paired[0], rows), summed[0]));
  Value b = Transpose(Numeric(right), Joined(Joined(paired[1], summed[1]), columns));
  const Dims leading = DimsAt(left, paired[0]);
  const Dim depth = Product(DimsAt(left, summed[0]));
  const bool has_plain_rows = rows.size() == 1 || (leading.empty() && !rows.empty());
  if (summed[0].size() != 1 || !has_plain_rows) a = ReshapeTo(a, Join(leading, {Product(DimsAt(left, rows)), depth}));
  if (summed[0].size() != 1 || columns.size() != 1)
    b = ReshapeTo(b, Join(leading, {depth, Product(DimsAt(right, columns))}));
  const bool is_shaped = columns.size() == 1 && (rows.size() == 1 || (has_plain_rows && summed[0].size() == 1));
  return is_shaped ? MatMul(a, b) : ReshapeTo(MatMul(a, b), e.dims());
}

}  // namespace

Value SortingOrder(Value x, int64_t axis) { return TopOf(x, axis, DimOf(x, axis), /*largest=*/false)[1]; }

Table ReductionPrimitives() {
  return {
      {"reduce_sum", ReducedBy("ReduceSum")},
      {"reduce_prod", ReducedBy("ReduceProd")},
      {"reduce_max reduce_or", ReducedBy("ReduceMax")},
      {"reduce_min reduce_and", ReducedBy("ReduceMin")},
      {"log_softmax", [](E e) { return LogSoftmax(e.x, e.Int("axis")); }},
      {"argmax argmin", PlaceOfExtreme},
      {"cumsum cumprod cummax cummin cumlogsumexp", RunningTotal},
      {"sort", Sorted},
      {"top_k", [](E e) { return TopOf(e.x, e.Int("axis"), e.ExtentOf(e.Param("k")), /*largest=*/true); }},
      {"dot_general", MatrixProduct},
  };
}

}  // namespace onnx_resume::jaxpr
