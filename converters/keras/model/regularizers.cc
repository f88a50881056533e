#include "converters/keras/model/regularizers.h"

#include "converters/config/config.h"
#include "converters/keras/dialect.h"

namespace onnx_resume::keras {
namespace {

std::string ClassOf(const Json& object, std::string_view what) {
  const std::string name = object.is_string() ? object.get<std::string>() : TextMember(object, "class_name");
  if (!IsBuiltIn(object) || name == "function")
    Refuse(Unsupported("the ", what, " ", DumpJson(object), " is custom code, which is not in the file."));
  return Folded(name);
}

Value Orthogonality(Config& config, Value x) {
  if (x.rank() != 2) Refuse(Invalid("OrthogonalRegularizer needs a matrix"));
  const Value rows =
      UnitNormalize(config.Choice("mode", {"rows", "columns"}) == "rows" ? x : Transpose(x, {1, 0}), {1});
  const Value positions = Iota(BuilderOf(x), DimOf(rows, 0));
  const Value overlaps = Where(Equal(Unsqueeze(positions, {1}), positions), 0, MatMul(rows, Transpose(rows, {1, 0})));
  const Value size = ScalarOf(BuilderOf(x), DimOf(rows, 0), DType::kFloat32);
  return Sum(Abs(overlaps)) * config.Number("factor", 0.01) / (size * (size - 1));
}

}  // namespace

Value UnitNormalize(Value x, const Ints& axes, double smallest_norm) {
  return x / Sqrt(Max(Sum(Square(x), axes, /*keep_axes=*/true), smallest_norm * smallest_norm));
}

Value Penalty(const Json& regularizer, Value x) {
  const std::string kind = ClassOf(regularizer, "regularizer");
  Config config(Member(regularizer, "config"));
  Value penalty = BuilderOf(x).Constant(0, DType::kFloat32);
  if (kind == "orthogonalregularizer") {
    penalty = Orthogonality(config, x);
  } else if (kind == "l1" || kind == "l2" || kind == "l1l2") {
    if (const double l1 = config.Number("l1", kind == "l1" ? 0.01 : 0); l1 != 0) penalty = Sum(Abs(x)) * l1;
    if (const double l2 = config.Number("l2", kind == "l2" ? 0.01 : 0); l2 != 0)
      penalty = penalty + Sum(Square(x)) * l2;
  } else {
    Refuse(Unsupported("the regularizer ", DumpJson(regularizer), " is not one of Keras's own."));
  }
  config.Finish();
  return penalty;
}

Spec ConstraintSpec(const Json& constraint, int64_t rank) {
  const std::string kind = ClassOf(constraint, "constraint");
  Config config(Member(constraint, "config"));
  Spec spec;
  if (kind == "nonneg") {
    spec = {"non_negative"};
  } else if (kind == "unitnorm") {
    spec = {"unit_norm"};
  } else if (kind == "maxnorm" || kind == "minmaxnorm") {
    spec = {"norm_range",
            {{"min", config.Number("min_value", 0)},
             {"max", config.Number("max_value", kind == "maxnorm" ? 2 : 1)},
             {"rate", config.Number("rate", 1)}}};
  } else {
    Refuse(Unsupported("the constraint ", DumpJson(constraint), " is not supported."));
  }
  if (kind != "nonneg") {
    std::vector<double> axes;
    for (const int64_t axis : config.IntList("axis", config.Mentions("axis") ? AxisRange(0, rank) : Ints{0}))
      axes.push_back(static_cast<double>(Axis(axis, rank)));
    spec.settings["axes"] = axes;
  }
  config.Finish();
  return spec;
}

}  // namespace onnx_resume::keras
