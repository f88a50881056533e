#include "onnx_ext/graph/formula_text.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

namespace onnx_resume {

Strings FormulaWriter::NamesOf(const Values& roots) {
  for (const int index : builder_.Ancestors(roots)) {
    if (const BuiltNode& node = builder_.node(index); !names_.contains(node.out[0].id())) Write(node);
  }
  Strings names;
  for (const Value root : roots) names.push_back(names_.at(root.id()));
  return names;
}

void FormulaWriter::Write(const BuiltNode& node) {
  // No gradient is taken of a formula.
  if (node.Is(kOwnDomain, "StopGradient")) {
    names_[node.out[0].id()] = names_.at(node.in[0].id());
    return;
  }
  if (!node.domain.empty() || node.body || IsRandom(node)) reject_(node);
  Strings attributes;
  for (const auto& [key, value] : node.attributes) attributes.push_back(key + " = " + TextOf(node, value));
  Strings inputs;
  for (const Value input : node.in) inputs.push_back(input ? names_.at(input.id()) : "\"\"");
  Strings outputs;
  for (const Value output : node.out) outputs.push_back(names_[output.id()] = absl::StrCat("v", ++written_));
  absl::StrAppend(&text_, "  ", absl::StrJoin(outputs, ", "), " = ", node.op, attributes.empty() ? "" : " <",
                  absl::StrJoin(attributes, ", "), attributes.empty() ? "" : ">", " (", absl::StrJoin(inputs, ", "),
                  ")\n");
}

std::string FormulaWriter::TextOf(const Node& node, const Attribute& attribute) const {
  const auto exactly = [](double number) { return absl::StrFormat("%.17e", number); };
  if (const auto* whole = std::get_if<int64_t>(&attribute)) return absl::StrCat(*whole);
  if (const auto* number = std::get_if<float>(&attribute)) return exactly(*number);
  if (const auto* list = std::get_if<Ints>(&attribute)) return absl::StrCat("[", absl::StrJoin(*list, ", "), "]");
  static const std::map<DType, std::string_view> types = {
      {DType::kFloat32, "float"}, {DType::kFloat64, "double"}, {DType::kInt64, "int64"}, {DType::kBool, "bool"}};
  constexpr int64_t kMostElements = 64;
  const auto* tensor = std::get_if<Tensor>(&attribute);
  if (!tensor || !types.contains(tensor->dtype()) || tensor->count() > kMostElements) {
    reject_(node);
    return {};
  }
  Strings values;
  for (const double value : tensor->ToDoubles()) values.push_back(exactly(value));
  return absl::StrCat(types.at(tensor->dtype()), tensor->shape().empty() ? "" : ShapeText(tensor->shape()), " {",
                      IsFloat(tensor->dtype()) ? absl::StrJoin(values, ", ") : absl::StrJoin(tensor->ToInts(), ", "),
                      "}");
}

}  // namespace onnx_resume
