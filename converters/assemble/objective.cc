#include "converters/assemble/objective.h"

#include <algorithm>
#include <numeric>
#include <set>

#include "base/refusal.h"
#include "onnx_ext/gradient/differentiate.h"

namespace onnx_resume {
namespace {

std::vector<Json> ForEachOutput(const Json& given, const std::vector<OutputName>& outputs, std::string_view what) {
  std::vector<Json> values(outputs.size(), given);
  if (given.is_array()) {
    if (given.size() != outputs.size())
      Refuse(Invalid("there are ", given.size(), " ", what, " for ", outputs.size(), " outputs"));
    values.assign(given.begin(), given.end());
  } else if (!IsSingleLoss(given)) {
    std::set<std::string> used;
    for (size_t i = 0; i < outputs.size(); ++i) {
      values[i] =
          Member(given, *used.insert(given.contains(outputs[i].name()) ? outputs[i].name() : outputs[i].layer).first);
    }
    for (const auto& [key, value] : given.items()) {
      if (!used.contains(key)) Refuse(Invalid("the ", what, " name '", key, "', which is not an output of the model"));
    }
  }
  return values;
}

}  // namespace

Objective Objective::From(const Json& given) {
  if (given.is_object() && given.contains("loss") && given.contains("loss_weights"))
    return {given["loss"], given["loss_weights"]};
  return {given};
}

bool IsSingleLoss(const Json& loss) {
  return !loss.is_structured() || loss.contains("class_name") || (loss.contains("name") && loss.contains("kwargs"));
}

Value TotalLoss(const Objective& objective, const std::vector<OutputName>& outputs, const Values& penalties,
                GraphBuilder& builder, const std::function<Value(size_t, const Json&, const std::string&)>& loss_of) {
  const std::vector<Json> losses = ForEachOutput(objective.loss, outputs, "losses");
  const std::vector<Json> weights = ForEachOutput(objective.loss_weights, outputs, "loss weights");
  Values terms;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (losses[i].is_null()) continue;
    const bool plain = outputs.size() == 1 && builder.UniqueName("y") == "y";
    const Value loss = loss_of(i, losses[i], plain ? "y" : builder.UniqueName("y_" + outputs[i].name()));
    terms.push_back(loss * (weights[i].is_null() ? 1 : weights[i].get<double>()));
  }
  terms.insert(terms.end(), penalties.begin(), penalties.end());
  if (terms.empty()) Refuse(Invalid("no output has a loss. Give one with --loss NAME or --loss FILE.json."));
  return std::accumulate(terms.begin() + 1, terms.end(), terms[0], [](Value sum, Value term) { return sum + term; });
}

std::vector<Use> UsesOf(Network& network) {
  const auto in = [](const Values& sorted, Value value) {
    return std::ranges::binary_search(sorted, value.id(), {}, &Value::id);
  };
  const Values reached = GradientReach(network.loss, {});
  Values rows;
  for (auto& [index, lookups] : network.lookups) {
    std::erase_if(lookups, [&](const Network::Lookup& lookup) { return !in(reached, lookup.rows); });
    for (const Network::Lookup& lookup : lookups) rows.push_back(lookup.rows);
  }
  const Values reached_densely = GradientReach(network.loss, rows);
  std::vector<Use> uses;
  for (const Value parameter : network.parameters) {
    uses.push_back(!in(reached, parameter)          ? Use::kUnused
                   : in(reached_densely, parameter) ? Use::kDense
                                                    : Use::kLookupOnly);
  }
  return uses;
}

}  // namespace onnx_resume
