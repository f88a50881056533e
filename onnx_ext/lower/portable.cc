#include "onnx_ext/lower/portable.h"

#include <absl/strings/str_join.h>

#include <algorithm>

#include "base/refusal.h"
#include "onnx_ext/expansion/importer.h"
#include "onnx_ext/lower/lower.h"
#include "onnx_ext/lower/portable_forms.h"
#include "onnx_ext/lower/portable_noise.h"
#include "onnx_ext/lower/portable_passes.h"
#include "onnx_ext/lower/small_integers.h"

namespace onnx_resume {
namespace {

constexpr int64_t kMostUnrolledTurns = 512;

// tract cannot match such a name with the size that an input then has.
void ForgetInnerAxisNames(Graph& graph) {
  for (ValueInfo& output : graph.outputs) output.axis_names.clear();
  for (Node& node : graph.nodes) {
    for (auto& [key, attribute] : node.attributes) {
      const auto* subgraph = std::get_if<Subgraph>(&attribute);
      if (!subgraph) continue;
      Graph inner = **subgraph;
      for (ValueInfo& input : inner.inputs) input.axis_names.clear();
      ForgetInnerAxisNames(inner);
      attribute = std::make_shared<const Graph>(std::move(inner));
    }
  }
}

// Then its source has meant them, and they stay.
bool HoldsDoubles(const Model& model) {
  const auto is_double = [](const ValueInfo& info) { return info.type.dtype == DType::kFloat64; };
  return std::ranges::any_of(model.graph.inputs, is_double) || std::ranges::any_of(model.graph.outputs, is_double);
}

// Some runtimes would skip it without a word.
void RefuseOwnRandomness(const Node& node) {
  if (!IsRandom(node)) return;
  Refuse(Unsupported("the step draws random numbers with ", node.op,
                     ", which runtimes treat differently. Export the model with --fresh-optimizer, which makes its "
                     "random numbers reproducible; or turn dropout off."));
}

}  // namespace

const std::set<std::string>& PortableOperators() {
  static const std::set<std::string> operators = {"Abs",
                                                  "Add",
                                                  "And",
                                                  "ArgMax",
                                                  "ArgMin",
                                                  "AveragePool",
                                                  "Cast",
                                                  "Ceil",
                                                  "Concat",
                                                  "Constant",
                                                  "Conv",
                                                  "Div",
                                                  "Equal",
                                                  "Erf",
                                                  "Exp",
                                                  "Expand",
                                                  "Floor",
                                                  "Gather",
                                                  "GatherElements",
                                                  "Gemm",
                                                  "Identity",
                                                  "Less",
                                                  "LessOrEqual",
                                                  "Log",
                                                  "MatMul",
                                                  "Max",
                                                  "MaxPool",
                                                  "Min",
                                                  "Mul",
                                                  "Neg",
                                                  "Not",
                                                  "Or",
                                                  "Pad",
                                                  "Pow",
                                                  "Range",
                                                  "ReduceMax",
                                                  "ReduceMean",
                                                  "ReduceMin",
                                                  "ReduceProd",
                                                  "ReduceSum",
                                                  "Relu",
                                                  "Reshape",
                                                  "Resize",
                                                  "ScatterElements",
                                                  "Shape",
                                                  "Sigmoid",
                                                  "Slice",
                                                  "Softmax",
                                                  "Sqrt",
                                                  "Squeeze",
                                                  "Sub",
                                                  "Tanh",
                                                  "TopK",
                                                  "Transpose",
                                                  "Unsqueeze",
                                                  "Where"};
  return operators;
}

std::set<std::string> OperatorsOf(const Model& model) {
  std::set<std::string> operators;
  ForEachNode(model.graph,
              [&](const Node& node) { operators.insert(node.domain.empty() ? node.op : node.domain + "." + node.op); });
  return operators;
}

Model Portable(Model lowered) {
  // Whether that has changed anything.
  const auto rewrite = [&](Values (*form)(const Node&, const Values&), bool expands) {
    const std::set<std::string> operators = OperatorsOf(lowered);
    bool has_changed = false;
    lowered = Rebuilt(lowered, /*dropout=*/true, [&](Importer& importer) {
      if (expands) importer.ExpandAllBut(PortableOperators());
      importer.UnrollUpTo(kMostUnrolledTurns);
      importer.Intercept([&](const Node& node, const Values& inputs) {
        Values outputs = At(node.Label(), [&] { return form(node, inputs); });
        has_changed |= !outputs.empty();
        return outputs;
      });
    });
    return has_changed || OperatorsOf(lowered) != operators;
  };
  // First, while a draw still looks as it was made.
  rewrite(DrawInFloats, /*expands=*/false);
  if (!HoldsDoubles(lowered)) rewrite(portable::WithoutDoubles, /*expands=*/false);
  rewrite(WithSmallConstants, /*expands=*/false);
  // A form may use an operator that has a form itself, or make an extent known.
  constexpr int kMostPasses = 8;
  for (int pass = 0; pass < kMostPasses && rewrite(portable::InPortableForm, /*expands=*/true);) ++pass;
  rewrite(portable::WithBoundsInRange, /*expands=*/false);
  ForEachNode(lowered.graph, RefuseOwnRandomness);
  RefuseLargeConstants(lowered.graph);
  ForgetInnerAxisNames(lowered.graph);
  return lowered;
}

std::string ObstaclesToPortability(const Model& model) {
  std::set<std::string> others;
  std::ranges::set_difference(OperatorsOf(model), PortableOperators(), std::inserter(others, others.end()));
  ForEachNode(model.graph, [&](const Node& node) {
    if (node.Is("", "MaxPool") && node.outputs.size() > 1) others.insert("MaxPool's indices");
  });
  if (HoldsDoubles(model)) others.insert("float64");
  if (others.empty()) return "";
  return absl::StrCat("the step also needs ", absl::StrJoin(others, ", "), ", which some runtimes lack",
                      others.contains("Scan") ? absl::StrCat(". With fixed shapes, a loop of up to ",
                                                             kMostUnrolledTurns, " iterations is unrolled")
                                              : "");
}

}  // namespace onnx_resume
