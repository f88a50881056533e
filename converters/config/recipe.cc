#include "converters/config/recipe.h"

#include <absl/strings/str_join.h>

#include "converters/config/options.h"
#include "converters/keras/optimizer/convert.h"
#include "converters/optax/config.h"
#include "converters/torch/config.h"
#include "converters/torch/optimizer/classes.h"
#include "onnx_ext/run/extensions.h"

namespace onnx_resume {
namespace {

// Lost in float32 beside any root that matters. It stands for 0 where a class would replace 0 by its default.
constexpr double kNegligibleEpsilon = 1e-30;

}  // namespace

void Recipe::ExpectEpsilonAt(const std::string& place, std::string_view target) {
  static const std::map<std::string, std::string> phrases = {{"raw", "to the root before bias correction"},
                                                             {"corrected", "to the root after bias correction"},
                                                             {"inside", "under the root"},
                                                             {"outside", "outside the root"},
                                                             {"denominator", "to the denominator"},
                                                             {"max", "inside the running maximum"}};
  const std::string own = rule().Has("epsilon_at")  ? rule().Text("epsilon_at")
                          : rule().kind == "adamax" ? "denominator"
                                                    : "corrected";
  if (own == place || rule().Number("epsilon") <= kNegligibleEpsilon) return;
  if (!phrases.contains(own)) Refuse(Corrupt("the rule ", rule().kind, " has the unknown epsilon_at '", own, "'."));
  Differs(absl::StrCat("epsilon: the source adds it ", phrases.at(own), ", and ", target, " ", phrases.at(place)));
}

void Recipe::ExpectRateInBuffer(bool in_buffer, std::string_view target) {
  if (!rule().Has("momentum") || rule().Is("rate_in_buffer", true) == in_buffer || has_constant_rate()) return;
  Differs(absl::StrCat("momentum: ", target, in_buffer ? " applies the rate before" : " applies the rate after",
                       " the momentum and the source does not, which matters under a schedule"));
}

double Recipe::DecayAs(const std::string& kind, std::string_view target) {
  if (!group.decay) return 0;
  const auto& [own, amount] = *group.decay;
  if (!amount.schedules.empty()) Differs(absl::StrCat("weight_decay: ", target, " cannot schedule it"));
  const bool converts = (own == "plain") != (kind == "plain");
  const bool couples_differently = (own == "coupled") != (kind == "coupled") && rule().kind != "sgd";
  if (couples_differently) {
    Differs(absl::StrCat("weight_decay: ", kind == "coupled" ? target : "the source", " adds it to the gradient, and ",
                         kind == "coupled" ? "the source" : target, " does not"));
  }
  if (!converts) return amount.base;
  if (!has_constant_rate() || group.rate.base == 0)
    Differs(absl::StrCat("weight_decay: in only one of the source and ", target, " does it follow the rate"));
  return kind == "plain" ? amount.base * group.rate.base : group.rate.base == 0 ? 0 : amount.base / group.rate.base;
}

std::pair<double, double> Recipe::AdagradFor(const std::string& place, std::string_view target) {
  const double start = rule().Number("initial_accumulator");
  const double epsilon = rule().Number("epsilon");
  // Under the root, epsilon is the same as a larger start.
  if (rule().Is("epsilon_at", "inside") && place == "outside") return {start + epsilon, kNegligibleEpsilon};
  ExpectEpsilonAt(place, target);
  return {start, epsilon};
}

void Recipe::Drop(const Spec& spec, std::string_view target) {
  Differs(absl::StrCat(spec.kind, ": ", target, " has no stock form of it with these settings, so it is left out"));
}

void Recipe::RefuseRule(std::string_view target) const {
  Refuse(Unsupported(target, " has no stock optimizer with the rule '", rule().kind,
                     "', even approximately. Choose another target, or resume with `onnx-resume train`."));
}

Json Call(std::string_view name, Json kwargs) {
  return {{"name", name}, {"kwargs", kwargs.is_null() ? Json::object() : std::move(kwargs)}};
}

const std::vector<ConfigDialect>& ConfigDialects() {
  using keras::Generation;
  static const std::vector<ConfigDialect> dialects = {
      {"keras3", [](Recipe& recipe) { return keras::WriteConfig(recipe, Generation::kKeras3); }},
      {"keras2", [](Recipe& recipe) { return keras::WriteConfig(recipe, Generation::kKeras2); }},
      {"keras2-legacy", [](Recipe& recipe) { return keras::WriteConfig(recipe, Generation::kLegacy); }},
      {"torch", torch::WriteConfig},
      {"optax", optax::WriteConfig},
  };
  return dialects;
}

Recipe ReadRecipe(const Json& source) {
  const std::string dialect = TextMember(source, "dialect");
  if (dialect == "torch") return torch::ReadConfig(Member(source, "chain"));
  return dialect == "optax" ? optax::ReadConfig(Member(source, "chain")) : keras::ReadConfig(source);
}

Recipe RecipeOfOption(const Json& given) {
  const Json call = given.is_string() ? ParseCall(given.get<std::string>()) : given;
  const std::string name = TextMember(call, "name");
  const Json kwargs = call.contains("kwargs") ? call["kwargs"] : Json::object();
  return At("the optimizer", [&] {
    Recipe recipe;
    if (const Spec* registered = FindRegisteredRule(name)) {
      Config config(kwargs);
      recipe.group = {.rule = *registered, .rate = {config.Number("lr")}};
      for (auto& [key, setting] : recipe.group.rule.settings)
        setting = std::holds_alternative<double>(setting) ? config.Number(key) : setting;
      config.Finish();
    } else if (const torch::OptimizerClass* type = torch::FindOptimizerClass(name);
               type && type->name != "SparseAdam") {
      Config config(torch::CompleteOptions(*type, kwargs));
      recipe.group = torch::ReadGroup(*type, config);
      config.Finish();
    } else {
      recipe = ReadRecipe(call.contains("kwargs") ? Json{{"class_name", name}, {"config", kwargs}} : call);
      if (!recipe.differences.empty()) Refuse(Unsupported(recipe.differences[0], "."));
      if (recipe.rule().kind == "muon")
        Refuse(Unsupported("Keras's Muon chooses its rule by the names of layers. Use torch's, by the name muon."));
    }
    return recipe;
  });
}

std::vector<Group> GroupsByDecay(Group like, const std::vector<size_t>& decayed, const std::vector<size_t>& exempt) {
  std::vector<Group> groups;
  for (const std::vector<size_t>* weights : {&decayed, &exempt}) {
    like.name = groups.empty() ? "optimizer" : "optimizer/group_1";
    like.parameters = *weights;
    if (!weights->empty()) groups.push_back(like);
    like.decay.reset();
    if (like.rule.kind != "custom") like.rule.settings.erase("weight_decay");
  }
  return groups;
}

bool HasUnconvertibleSetting(const Spec& rule) {
  return rule.Has("rate_decay") || rule.Has("decay_after") || rule.Has("rate_scale") ||
         rule.Is("absolute_rate", true) || rule.Is("averaged", true) || rule.Is("uncapped", true) ||
         rule.Is("epsilon_at", "floor");
}

bool HasOnePlainGroup(const Run& run) {
  if (run.optimizers.size() != 1 || run.optimizers[0].groups.size() != 1) return false;
  const Optimizer& optimizer = run.optimizers[0];
  const Group& group = optimizer.groups[0];
  const auto is_plain = [](const Spec& spec) {
    return !spec.Has("start") && !spec.Has("stop") && !spec.Has("epsilon");
  };
  const bool on_own_count = group.clock.period == 1 && group.clock.stride == 1 &&
                            ScheduleCount(run, optimizer, group) == optimizer.count &&
                            !(run.loss_scale && group.clock.counts_batches);
  return !group.maximize && !group.rate.known_before && group.scheduled_settings.empty() &&
         (on_own_count || group.rate.schedules.empty()) && !HasUnconvertibleSetting(group.rule) &&
         std::ranges::all_of(group.rate.schedules, is_plain) && std::ranges::all_of(optimizer.steps, is_plain) &&
         std::ranges::none_of(run.parameters,
                              [](const Parameter& each) { return each.constraint || each.missed_updates != 0; });
}

Conversion ConvertConfig(const Json& source, std::string_view target, bool approximate) {
  const ConfigDialect* dialect = FindEntry(ConfigDialects(), target);
  if (!dialect) Refuse(Invalid("'", target, "' is not one of ", EntryNames(ConfigDialects())));
  const std::string own = TextMember(source, "dialect");
  if (own.empty() && target == "keras3" && keras::OnlyKeras3Has(source)) return {source, {}};
  Recipe recipe = ReadRecipe(source);
  if (own == target) return {source, {}};
  Conversion conversion{dialect->write(recipe), recipe.differences};
  if (recipe.nadam_product_per_weight != (recipe.rule().kind == "nadam" && target == "keras2")) {
    conversion.differences.emplace_back(
        "nadam: a compiled Keras 2 step advances the product of momenta once for each weight, which changes the "
        "first steps");
  }
  if (!conversion.differences.empty() && !approximate) {
    Refuse(Unsupported("a stock ", target, " optimizer would train differently. ",
                       absl::StrJoin(conversion.differences, "; "), ". Add --approximate to get the closest one."));
  }
  return conversion;
}

}  // namespace onnx_resume
