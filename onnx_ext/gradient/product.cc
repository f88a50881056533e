#include <absl/strings/str_join.h>

#include <algorithm>
#include <set>

#include "base/refusal.h"
#include "onnx_ext/gradient/rules.h"

namespace onnx_resume {
namespace {

using B = const Backward&;

Value Swapped(Value x) { return MoveAxis(x, -1, -2); }

Value AsRows(Value x) { return x.rank() == 2 ? x : ReshapeTo(x, {Product(DimsOf(x, 0, x.rank() - 1)), DimOf(x, -1)}); }

Value MatMulGradient(B b) {
  Value left = b.In(0);
  Value right = b.In(1);
  Value g = b.g;
  if (right.rank() == 1) {
    right = Unsqueeze(right, {1});
    g = Unsqueeze(g, {-1});
  }
  if (left.rank() == 1) {
    left = Unsqueeze(left, {0});
    g = Unsqueeze(g, {-2});
  }
  Value gradient;
  if (b.input == 1 && right.rank() == 2) {
    // One product over all the rows, where a sum of a product for each batch would do the same.
    gradient = Emit("Gemm", {AsRows(left), AsRows(g)}, {{"transA", 1}});
  } else {
    const Value operand = b.input == 0 ? left : right;
    Shape batched = g.shape();
    std::copy_n(operand.shape().rbegin(), 2, batched.rbegin());
    gradient = Unbroadcast(b.input == 0 ? MatMul(g, Swapped(right)) : MatMul(Swapped(left), g), operand, batched);
  }
  return b.x.rank() == 1 ? ReshapeTo(gradient, DimsOf(b.x)) : gradient;
}

Value GemmGradient(B b) {
  if (b.input == 2) return Unbroadcast(b.g, b.x, b.y.shape()) * b.node.Get("beta", 1.0F);
  const int64_t left_swapped = b.node.Int("transA");
  const int64_t right_swapped = b.node.Int("transB");
  const auto gemm = [&](Value p, int64_t swap_p, Value q, int64_t swap_q) {
    return Emit("Gemm", {p, q}, {{"alpha", b.node.Get("alpha", 1.0F)}, {"transA", swap_p}, {"transB", swap_q}});
  };
  if (b.input == 0)
    return left_swapped ? gemm(b.In(1), right_swapped, b.g, 1) : gemm(b.g, 0, b.In(1), 1 - right_swapped);
  return right_swapped ? gemm(b.g, 1, b.In(0), left_swapped) : gemm(b.In(0), 1 - left_swapped, b.g, 0);
}

Value EinsumGradient(B b) {
  Strings terms = EinsumSubscripts(b.node, b.node.in);
  const std::string own = terms[b.input];
  if (std::set(own.begin(), own.end()).size() != own.size()) {
    Refuse(Unsupported("it takes a diagonal ('", own, "'). Multiply by an identity matrix instead."));
  }
  Values operands = b.node.in;
  operands[b.input] = b.g;
  terms[b.input] = terms.back();
  terms.pop_back();

  // Axes that only this input has were summed away, and get the same gradient throughout.
  const std::string others = absl::StrJoin(terms, ",");
  std::string shared;
  Ints summed;
  for (int64_t axis = 0; axis < std::ssize(own); ++axis) {
    if (others.find(own[axis]) == std::string::npos) {
      summed.push_back(axis);
    } else {
      shared += own[axis];
    }
  }
  Value gradient = Unsqueeze(Einsum(others + "->" + shared, operands), summed);
  Ints broadcast;
  for (int64_t axis = 0; axis < b.x.rank(); ++axis) {
    if (b.x.shape()[axis] == 1) broadcast.push_back(axis);
  }
  gradient = Sum(gradient, broadcast, /*keep_axes=*/true);
  return gradient.shape() == b.x.shape() ? gradient : ExpandTo(gradient, DimsOf(b.x));
}

}  // namespace

std::vector<GradientRule> ProductGradients() {
  return {{"Einsum", EinsumGradient}, {"Gemm", GemmGradient}, {"MatMul", MatMulGradient}};
}

}  // namespace onnx_resume
