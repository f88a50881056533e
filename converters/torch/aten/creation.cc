// Operators that make a tensor, copy one, or tell its size.
#include "converters/torch/aten/call.h"

namespace onnx_resume::torch::aten {
namespace {

// What an empty tensor holds is not defined, so it may as well be zeros.
Value Filled(C c) {
  c.Ignore({"self", "stride"});
  const Dims dims = c.Has("size") ? c.Extents("size") : DimsOf(c.x());
  const std::string key = c.Has("value") ? "value" : "fill_value";
  const double usual = c.op().find("ones") == std::string::npos ? 0 : 1;
  if (c.Has(key) && (!c.IsNumber(key) || !IsFloat(c.dtype()))) return ExpandTo(c.Promoted(key), dims);
  return Full(c.builder, dims, c.builder.ConstantOf(c.Promoted(key, usual))->Item(), c.dtype());
}

Value Arange(C c) {
  if (!c.IsFloating("start") && !c.IsFloating("end") && !c.IsFloating("step")) {
    const DType dtype = DType::kInt64;
    return Emit("Range", {c.Operand("start", dtype, 0), c.Operand("end", dtype), c.Operand("step", dtype, 1)});
  }
  const DType dtype = DType::kFloat64;
  const Value start = c.Operand("start", dtype, 0);
  const Value step = c.Operand("step", dtype, 1);
  const int64_t known = c.ResultExtent(0);
  const Dim count = known >= 0 ? Dim(known) : AsDim(Ceil((c.Operand("end", dtype) - start) / step));
  c.Ignore({"end"});
  return ToFloat(start) + ToFloat(Iota(c.builder, count)) * ToFloat(step);
}

// PyTorch counts the second half from the end, so that both ends are exact.
Value Linspace(C c) {
  const Dim steps = c.Extent("steps");
  const Value start = c.Operand("start", DType::kFloat32);
  const Value end = c.Operand("end", DType::kFloat32);
  const Value last = ScalarOf(c.builder, (steps - 1).AtLeast(1), DType::kFloat32);
  const Value at = ToFloat(Iota(c.builder, steps));
  const Value step = (end - start) / last;
  return Where(Less(at * 2, last), start + step * at, end - step * (last - at));
}

Value Eye(C c) {
  return Equal(Unsqueeze(Iota(c.builder, c.Extent("n")), {1}), Iota(c.builder, c.Extent("m", c.Extent("n"))));
}

Value OneHot(C c) {
  const Value x = c.x();
  Dim classes = c.Extent("num_classes", -1);
  if (classes.known() && classes.number() < 0) classes = AsDim(Reduce("ReduceMax", x, AxisRange(0, x.rank()))) + 1;
  c.RequireInRange(x, {"a class", classes});
  return Equal(Unsqueeze(x, {-1}), Iota(c.builder, classes));
}

// The outputs get their type afterwards.
Value Same(C c) {
  c.Ignore({"other", "copy"});
  return c.x();
}

Value Copy(C c) {
  const Value source = c.Promoted("src");
  return source.shape() == c.x().shape() ? source : ExpandTo(source, DimsOf(c.x()));
}

}  // namespace

Operators CreationOperators() {
  return {
      {"empty zeros ones full empty_like zeros_like ones_like full_like new_empty new_zeros new_ones new_full "
       "empty_strided new_empty_strided fill zero",
       Filled},
      {"scalar_tensor", [](C c) { return c.PromotedX(); }},
      {"arange", Arange},
      {"linspace", Linspace},
      {"eye", Eye},
      {"one_hot", OneHot},
      {"clone _to_copy lift_fresh_copy prims.convert_element_type", Same},
      {"to type_as contiguous alias detach lift_fresh resolve_conj resolve_neg", Same, Sharing::kReshaped},
      {"copy", Copy},
      {"item _local_scalar_dense", [](C c) { return Constants(ReshapeTo(c.x(), {})); }},
      {"sym_size", [](C c) { return ScalarOf(c.builder, DimOf(c.x(), c.Axis()), DType::kInt64); }},
      {"sym_numel", [](C c) { return ScalarOf(c.builder, Product(DimsOf(c.x())), DType::kInt64); }},
  };
}

}  // namespace onnx_resume::torch::aten
