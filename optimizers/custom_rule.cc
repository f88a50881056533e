#include "optimizers/custom_rule.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <algorithm>

#include "base/refusal.h"
#include "base/text.h"

namespace onnx_resume {
namespace {

std::pair<std::string_view, std::string_view> HalvesAround(std::string_view text, char mark) {
  const std::pair<std::string_view, std::string_view> halves = absl::StrSplit(text, absl::MaxSplits(mark, 1));
  return {absl::StripAsciiWhitespace(halves.first), absl::StripAsciiWhitespace(halves.second)};
}

[[noreturn]] void RefuseDeclaration(std::string_view text) {
  Refuse(
      Invalid("'", text, "' declares no tensor. Write it as \"m\", \"row: float32[w0]\" or \"steps: int64[] = 1\"."));
}

SlotSpec DeclaredTensor(std::string_view text, const Shape& weight) {
  const auto [typed, start] = HalvesAround(text, '=');
  const auto [name, type] = HalvesAround(typed, ':');
  auto [dtype, extents] = HalvesAround(type, '[');
  SlotSpec slot{std::string(name), weight, ParseNumber(start).value_or(0), start == "weight", DTypeFromName(dtype)};
  const bool has_extents = type.find('[') != std::string_view::npos;
  const bool is_name =
      !name.empty() && std::ranges::all_of(name, [](char c) { return absl::ascii_isalnum(c) || c == '_'; });
  if (!is_name || (!type.empty() && slot.dtype == DType::kUnknown) ||
      (has_extents && (slot.starts_as_weight || !absl::ConsumeSuffix(&extents, "]"))) ||
      !(start.empty() || slot.starts_as_weight || ParseNumber(start)))
    RefuseDeclaration(text);
  if (has_extents) slot.shape.clear();
  for (std::string_view extent : absl::StrSplit(extents, ' ', absl::SkipEmpty())) {
    const bool is_axis = absl::ConsumePrefix(&extent, "w");
    const int64_t number = ParseWholeNumber(extent).value_or(-1);
    if (number < 0 && (is_axis || extent != "?")) RefuseDeclaration(text);
    if (is_axis && number >= std::ssize(weight)) {
      Refuse(Invalid("'", text, "' names an axis that a weight of the shape ", ShapeText(weight),
                     " lacks. Put such weights in a group with another rule."));
    }
    slot.shape.push_back(is_axis ? weight[number] : number);
  }
  return slot;
}

}  // namespace

std::string JoinDeclarations(std::vector<std::string> declarations) {
  for (std::string& declaration : declarations) std::ranges::replace(declaration, ',', ' ');
  return absl::StrJoin(declarations, ",");
}

std::vector<SlotSpec> DeclaredTensors(std::string_view declarations, const Shape& weight) {
  std::vector<SlotSpec> tensors;
  for (const std::string_view text : absl::StrSplit(declarations, ',', absl::SkipEmpty()))
    tensors.push_back(DeclaredTensor(text, weight));
  return tensors;
}

std::vector<SlotSpec> TracedSlots(const Spec& rule, const Shape& weight) {
  const std::string shape = ShapeText(weight);
  for (std::string_view entry : absl::StrSplit(rule.Text("slots"), ';')) {
    if (absl::ConsumePrefix(&entry, shape)) return DeclaredTensors(absl::StripAsciiWhitespace(entry), weight);
  }
  Refuse(Invalid(rule.Text("name"), " was traced without a weight of the shape ", shape, ". Export it again."));
}

std::vector<SlotSpec> SharedStateOf(const Optimizer& optimizer) {
  std::vector<SlotSpec> state;
  std::map<std::string, std::string> owners;
  for (const Group& group : optimizer.groups) {
    if (!group.rule.Has(kSharedState)) continue;
    for (SlotSpec& tensor : DeclaredTensors(group.rule.Text(kSharedState), {})) {
      const auto [owner, is_new] = owners.emplace(tensor.name, group.rule.Text("name"));
      if (owner->second != group.rule.Text("name"))
        Refuse(Invalid("two rules of ", optimizer.name, " have the state '", tensor.name, "'. Rename one."));
      if (tensor.dtype == DType::kUnknown) tensor.dtype = DType::kFloat32;
      if (is_new) state.push_back(tensor);
    }
  }
  return state;
}

}  // namespace onnx_resume
