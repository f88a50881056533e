#include "converters/torch/optimizer/traced.h"

#include <absl/strings/str_join.h>

#include "base/refusal.h"
#include "optimizers/custom_rule.h"

namespace onnx_resume::torch {
std::vector<Group> TracedGroups(const StoredOptimizer& stored, const Traced& traced,
                                const std::vector<NamedWeight>& weights) {
  std::map<std::string, Shape> shapes;
  for (const NamedWeight& weight : weights) shapes[weight.names.at(0)] = weight.value.shape();
  std::vector<Group> groups;
  bool has_function = false;
  for (const Json& options : stored.groups) {
    std::map<std::string, std::string> slots;
    for (size_t i = 0; const Json& id : options.at("params")) {
      const std::string name = options.at("param_names").at(i++);
      const std::string own = DeclarationsOf(stored.state.at(IdText(id)), shapes.at(name));
      if (slots.emplace(ShapeText(shapes.at(name)), own).first->second == own) continue;
      Refuse(Unsupported(traced.name, " keeps other state for ", name,
                         " than for a weight of the same shape. Put the two into groups of their own."));
    }
    const Json& rate = Member(options, "lr");
    Group& group = groups.emplace_back(Group{.rate = {rate.is_number() ? rate.get<double>() : 0}});
    group.rule = {kTracedRule,
                  {{"name", traced.name},
                   {"slots", absl::StrJoin(slots, ";", absl::PairFormatter(" "))},
                   {kSharedState, DeclarationsOf(traced.shared, std::nullopt)}}};
    for (const std::string& key : traced.scheduled)
      group.rule.settings[key] = (key == "beta1" ? options.at("betas").at(0) : options.at(key)).get<double>();
    if (!slots.empty() && !std::exchange(has_function, true)) group.rule.settings["function"] = traced.function;
  }
  return groups;
}

}  // namespace onnx_resume::torch
