// Operators that take an image to another grid.
#include <algorithm>

#include "converters/torch/aten/call.h"
#include "onnx_ext/expansion/expansions.h"

namespace onnx_resume::torch::aten {
namespace {

// Either the sizes or the factors are empty.
struct Enlargement {
  explicit Enlargement(C c) : sizes(c.Extents("output_size")), factors(c.Numbers("scale_factors")) {}

  Dim ExtentAfter(Value x, int64_t axis) const {
    if (factors.empty()) return sizes.at(axis - 2);
    const Dim extent = DimOf(x, axis);
    const double factor = factors.at(axis - 2);
    if (extent.known()) return static_cast<int64_t>(static_cast<double>(extent.number()) * factor);
    return factor == std::floor(factor) ? extent * static_cast<int64_t>(factor)
                                        : AsDim(ScalarOf(BuilderOf(x), extent, DType::kFloat64) * factor);
  }

  Dims sizes;
  std::vector<double> factors;
};

Value Resized(Value x, const Enlargement& to, bool by_factors, Attributes attributes) {
  GraphBuilder& builder = BuilderOf(x);
  Dims dims = DimsOf(x, 0, 2);
  for (int64_t axis = 2; axis < x.rank(); ++axis) dims.push_back(to.ExtentAfter(x, axis));
  if (!by_factors) return ReshapeTo(Emit("Resize", {x, {}, {}, Pack(builder, dims)}, std::move(attributes)), dims);
  std::vector<double> scales = {1, 1};
  scales.insert(scales.end(), to.factors.begin(), to.factors.end());
  const Value constant = builder.Constant(Tensor::FromDoubles(DType::kFloat32, {x.rank()}, scales));
  return ReshapeTo(Emit("Resize", {x, {}, constant}, std::move(attributes)), dims);
}

// Which element is the nearest can depend on a rounding, so other factors than whole ones follow PyTorch's arithmetic.
Value Nearest(C c) {
  const Enlargement to(c);
  Value x = c.x();
  if (!to.factors.empty() && std::ranges::all_of(to.factors, [](double each) { return each == std::floor(each); })) {
    return Resized(x, to, /*by_factors=*/true,
                   {{"mode", "nearest"}, {"coordinate_transformation_mode", "asymmetric"}, {"nearest_mode", "floor"}});
  }
  for (int64_t axis = 2; axis < x.rank(); ++axis) {
    const Dim count = to.ExtentAfter(x, axis);
    const Value extent = ScalarOf(c.builder, DimOf(x, axis), DType::kFloat32);
    const Value step = to.factors.empty() ? extent / ScalarOf(c.builder, count, DType::kFloat32)
                                          : c.builder.Constant(1 / to.factors.at(axis - 2), DType::kFloat32);
    const Value centers = ToFloat(Iota(c.builder, count)) + (c.op().find("exact") == std::string::npos ? 0 : 0.5);
    x = Gather(x, axis, Cast(Min(centers * step, extent - 1), DType::kInt64));
  }
  return x;
}

Value Interpolated(C c) {
  const Enlargement to(c);
  const bool at_corners = c.Flag("align_corners");
  Attributes attributes = {{"mode", c.op().find("cubic") == std::string::npos ? "linear" : "cubic"},
                           {"coordinate_transformation_mode", at_corners ? "align_corners" : "half_pixel"}};
  if (c.op().ends_with("_aa")) attributes.insert({{"antialias", 1}, {"exclude_outside", 1}, {"cubic_coeff_a", -0.5F}});
  return Resized(c.x(), to, !at_corners && !to.factors.empty(), attributes);
}

Value GridSample(C c) {
  static const Strings modes = {"bilinear", "nearest", "bicubic"};
  static const Strings paddings = {"zeros", "border", "reflection"};
  const Node node{.op = "GridSample",
                  .attributes = {{"mode", modes.at(c.Int("interpolation_mode"))},
                                 {"padding_mode", paddings.at(c.Int("padding_mode"))},
                                 {"align_corners", c.Int("align_corners")}}};
  return ExpandGridSample(node, {c.x(), c.Tensor("grid")})[0];
}

}  // namespace

Operators ResamplingOperators() {
  return {
      {"upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d "
       "_upsample_nearest_exact3d",
       Nearest},
      {"upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa "
       "_upsample_bicubic2d_aa",
       Interpolated},
      {"grid_sampler grid_sampler_2d grid_sampler_3d", GridSample},
  };
}

}  // namespace onnx_resume::torch::aten
