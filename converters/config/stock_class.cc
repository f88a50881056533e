#include "converters/config/stock_class.h"

#include <algorithm>
#include <cmath>

#include "optimizers/rules.h"

namespace onnx_resume {
namespace {

using enum Argument::Trait;

// "betas[0]" is the item 0 of "betas".
std::pair<std::string, std::optional<size_t>> KeyAndItem(const Argument& argument) {
  const size_t bracket = argument.theirs.find('[');
  if (bracket == std::string_view::npos) return {std::string(argument.theirs), std::nullopt};
  return {std::string(argument.theirs.substr(0, bracket)), argument.theirs[bracket + 1] - '0'};
}

Json& PlaceOf(const Argument& argument, Json& kwargs) {
  const auto [key, item] = KeyAndItem(argument);
  return item ? kwargs[key][*item] : kwargs[key];
}

// Nothing for an optional argument that is left out.
std::optional<Setting> ReadArgument(const Argument& argument, const DeclaredSetting& declared, Config& config) {
  const auto [key, item] = KeyAndItem(argument);
  Json given = config.Get(key);
  if (item && !given.is_null()) {
    if (!given.is_array() || *item >= given.size())
      Refuse(Invalid("'", key, "' needs at least ", *item + 1, " numbers."));
    given = Json(given[*item]);
  }
  const bool optional = argument.traits & kOptional;
  if (given.is_null() && !(optional && config.Mentions(key))) given = argument.fallback;
  if (given.is_null() && optional) return std::nullopt;
  Config one(Json{{argument.theirs, given}});
  if (!declared.choices.empty()) return std::string(declared.choices.at(one.Flag(argument.theirs)));
  if (std::holds_alternative<bool>(declared.value)) return one.Flag(argument.theirs);
  if (std::holds_alternative<int64_t>(declared.value)) return one.Int(argument.theirs);
  if (std::holds_alternative<double>(declared.value)) return one.Number(argument.theirs);
  return one.Numbers(argument.theirs);
}

void Hold(const Argument& argument, const std::optional<Setting>& value, Spec& spec) {
  if (!value || ((argument.traits & kOffAtZero) && value == Setting(0.0)) ||
      ((argument.traits & kOffUnlessPositive) && std::get<double>(*value) <= 0))
    return;
  spec.settings[std::string(argument.ours)] = *value;
}

// A setting that the Spec lacks, as plain SGD lacks a momentum, is off.
std::optional<Setting> ValueToWrite(const StockClass& type, const Argument& argument, const Spec& spec) {
  if ((argument.traits & kOptional) && !spec.Has(argument.ours)) return std::nullopt;
  const Setting* value = spec.Find(argument.ours);
  return value ? *value : FindDeclared(type.fixed.kind, argument.ours)->value;
}

Json WholeIfItIs(Json json) {
  if (json.is_array()) std::ranges::transform(json, json.begin(), WholeIfItIs);
  return json.is_number_float() && json == std::floor(json.get<double>()) ? Json(WholeSteps(json)) : json;
}

// Whether the setting's value changes no more than the rounding.
bool IsImmaterial(const Spec& spec, std::string_view key) {
  return key == "double_scalars" || (key == "amsgrad_of" && !spec.Flag("amsgrad")) ||
         (key == "rate_in_buffer" && !spec.Has("momentum")) ||
         (key == "epsilon_at" && spec.NumberOr("epsilon", 1) <= kNegligibleEpsilon);
}

}  // namespace

Spec StockClass::Read(Config& config, double* rate) const {
  Spec spec = fixed;
  double start = 1;
  for (const Argument& argument : arguments) {
    if (const auto [key, item] = KeyAndItem(argument);
        item && config.Get(key).size() > *item + 1 && !FindArgument(absl::StrCat(key, "[", *item + 1, "]")))
      Refuse(Invalid("'", key, "' takes ", *item + 1, " numbers. Write decimals with a point."));
    if (argument.ours == Argument::kRate) {
      start = config.Number(argument.theirs);
    } else if (!argument.ours.empty()) {
      Hold(argument, ReadArgument(argument, *FindDeclared(fixed.kind, argument.ours), config), spec);
    }
  }
  if (restatement.from_class) restatement.from_class(spec, start);
  if (rate) *rate = start;
  return spec.kind == "momentum" && !spec.Has("momentum") ? Spec{"sgd"} : spec;
}

Json StockClass::Write(Spec spec, double* rate) const {
  double start = rate ? *rate : 1;
  if (restatement.to_class) restatement.to_class(spec, start);
  if (rate) *rate = start;
  Json kwargs = Json::object();
  for (const Argument& argument : arguments) {
    if (argument.ours.empty()) continue;
    if (const auto value = argument.ours == Argument::kRate ? start : ValueToWrite(*this, argument, spec)) {
      Json json = std::visit([](const auto& each) { return Json(each); }, *value);
      if (json.is_string()) json = json == FindDeclared(fixed.kind, argument.ours)->choices.at(1);
      PlaceOf(argument, kwargs) = argument.traits & kWhole ? WholeIfItIs(json) : json;
    } else if (!argument.fallback.is_null() && argument.fallback != 0) {
      PlaceOf(argument, kwargs) = nullptr;
    }
  }
  return kwargs;
}

std::vector<std::pair<std::string, std::optional<Setting>>> StockClass::Unexpressed(Spec spec) const {
  double rate = 1;
  if (restatement.to_class) restatement.to_class(spec, rate);
  // What a class fixes may depend on its arguments.
  Spec stock = fixed;
  for (const Argument& argument : arguments) {
    if (FindDeclared(fixed.kind, argument.ours)) Hold(argument, ValueToWrite(*this, argument, spec), stock);
  }
  if (restatement.from_class) restatement.from_class(stock, rate);
  std::vector<std::pair<std::string, std::optional<Setting>>> lost;
  for (const DeclaredSetting& declared : SettingsOf(spec.kind)) {
    if (std::ranges::count(arguments, declared.name, &Argument::ours) > 0 || IsImmaterial(spec, declared.name))
      continue;
    const Setting* theirs = stock.Find(declared.name);
    if (theirs ? !spec.Is(declared.name, *theirs) : spec.Has(declared.name))
      lost.emplace_back(declared.name, theirs ? std::optional(*theirs) : std::nullopt);
  }
  return lost;
}

std::optional<size_t> StockClass::DistanceTo(const Spec& spec) const {
  if (spec.kind != fixed.kind && (spec.kind != "sgd" || fixed.kind != "momentum")) return std::nullopt;
  const auto lost = Unexpressed(spec);
  const bool is_close = FindEntry(Rules(), spec.kind) ||
                        std::ranges::all_of(lost, [&](const auto& each) { return caveats.contains(each.first); });
  return is_close ? std::optional(lost.size()) : std::nullopt;
}

const Argument* StockClass::FindArgument(std::string_view theirs) const {
  const auto found = std::ranges::find(arguments, theirs, &Argument::theirs);
  return found == arguments.end() ? nullptr : &*found;
}

Json StockClass::Defaults() const {
  Json defaults = Json::object();
  for (const Argument& argument : arguments) PlaceOf(argument, defaults) = argument.fallback;
  return defaults;
}

void MoveEpsilonIntoAccumulator(Spec& spec, double& /*rate*/) {
  if (spec.Text("epsilon_at") != "inside") return;
  spec.settings["initial_accumulator"] = spec.Number("initial_accumulator") + spec.Number("epsilon");
  spec.settings["epsilon"] = kNegligibleEpsilon;
}

void LeaveRoundingToCompiler(Spec& spec, double& /*rate*/) { spec.settings.erase("by_reciprocal"); }

void PrependRate(Spec& spec, double& rate) {
  auto& values = std::get<std::vector<double>>(spec.settings["values"]);
  values.insert(values.begin(), rate);
}

void TakeRateFromValues(Spec& spec, double& rate) {
  auto& values = std::get<std::vector<double>>(spec.settings["values"]);
  if (values.size() != spec.Numbers("boundaries").size() + 1 || !std::ranges::is_sorted(spec.Numbers("boundaries")))
    Refuse(Invalid("it needs ascending boundaries, and one value more than boundaries."));
  rate = values[0];
  values.erase(values.begin());
}

void BoundariesToMilestones(Spec& spec) {
  for (double& boundary : std::get<std::vector<double>>(spec.settings["boundaries"]))
    boundary = std::floor(boundary) + 1;
}

}  // namespace onnx_resume
