#include "onnx_ext/graph/formula_text.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "base/refusal.h"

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
  if (const auto* text = std::get_if<std::string>(&attribute)) return '"' + *text + '"';
  static const std::map<DType, std::string_view> types = {
      {DType::kFloat32, "float"}, {DType::kFloat64, "double"}, {DType::kInt64, "int64"}, {DType::kBool, "bool"}};
  constexpr int64_t kMostElements = 1 << 17;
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

std::string UpdateFunctionText(const Values& inputs, const Strings& output_names, const Values& outputs) {
  const GraphBuilder& builder = BuilderOf(inputs.at(0));
  std::map<int, std::string> names;
  Strings input_names;
  std::string casts;
  for (const Value input : inputs) {
    const std::string& name = input_names.emplace_back(builder.NameOf(input));
    absl::StrAppend(&casts, "  ", names[input.id()] = "given_" + name,
                    " = Cast <to = ", static_cast<int>(input.dtype()), "> (", name, ")\n");
  }
  FormulaWriter formula(builder, names, [](const Node& node) {
    Refuse(Unsupported("it needs ", node.Label(), ", which an exported optimizer cannot use. Use another optimizer."));
  });
  std::string ending;
  for (size_t i = 0; const std::string& result : formula.NamesOf(outputs))
    absl::StrAppend(&ending, "  ", output_names.at(i++), " = Identity (", result, ")\n");
  return absl::StrCat("<domain: \"traced\", opset_import: [\"\": ", builder.opset(), "]>\nUpdate (",
                      absl::StrJoin(input_names, ", "), ") => (", absl::StrJoin(output_names, ", "), ") {\n", casts,
                      formula.text(), ending, "}");
}

}  // namespace onnx_resume
