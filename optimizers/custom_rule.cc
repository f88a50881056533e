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
                     " lacks. Put such weights in a group with another optimizer."));
    }
    slot.shape.push_back(is_axis ? weight[number] : number);
  }
  return slot;
}

}  // namespace

bool TakesNaN(const Run& run) {
  const auto takes = [](const Group& group) { return group.rule.Is(kTakesNaN, true); };
  return (run.loss_scale && run.loss_scale->growth_steps > 0) ||
         (run.optimizers.size() == 1 && std::ranges::any_of(run.optimizers[0].groups, takes));
}

std::string JoinDeclarations(std::vector<std::string> declarations) {
  for (std::string& declaration : declarations) std::ranges::replace(declaration, ',', ' ');
  return absl::StrJoin(declarations, ",");
}

// A float tensor like the weight needs only its name. A Python float has that shape too, if the weight is a scalar.
std::string DeclarationsOf(const StateTensors& tensors, const std::optional<Shape>& weight) {
  std::vector<std::string> declared;
  for (const auto& [name, tensor] : tensors) {
    const bool is_number = tensor.shape().empty() && tensor.dtype() == DType::kFloat64;
    declared.push_back(IsFloat(tensor.dtype()) && tensor.shape() == weight && !is_number
                           ? name
                           : absl::StrCat(name, ": ", TypeText(tensor)));
  }
  return JoinDeclarations(declared);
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
        Refuse(
            Invalid("two custom optimizers of ", optimizer.name, " have the state '", tensor.name, "'. Rename one."));
      if (tensor.dtype == DType::kUnknown) tensor.dtype = DType::kFloat32;
      if (is_new) state.push_back(tensor);
    }
  }
  return state;
}

}  // namespace onnx_resume
