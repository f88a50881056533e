#include "onnx_ext/run/open_order.h"

#include <algorithm>

#include "base/refusal.h"

namespace onnx_resume {

Check OpenOrderCheck() {
  return {"order",
          "the checkpoint does not show which of several weights of one shape has which optimizer state. Resume with "
          "to_torch(module), which takes the order from the module; or export again with --graph or --param-names."};
}

bool HasOpenOrder(const Run& run) { return std::ranges::count(run.checks, OpenOrderCheck().name, &Check::name) > 0; }

void RequireSettledOrder(const Run& run) {
  if (HasOpenOrder(run)) Refuse(Invalid(OpenOrderCheck().message));
}

std::map<size_t, size_t> SettleOrder(const Strings& names, Run& run) {
  std::map<std::string, size_t> place_of;
  for (const std::string& name : names) place_of.emplace(name, place_of.size());
  const std::vector<Parameter> before = run.parameters;
  std::map<size_t, size_t> moved;
  for (Optimizer& optimizer : run.optimizers) {
    for (Group& group : optimizer.groups) {
      std::map<Shape, std::vector<size_t>> alike;
      for (const size_t index : group.parameters) alike[before[index].value.shape()].push_back(index);
      for (const auto& [shape, holders] : alike) {
        for (const size_t index : holders) {
          if (holders.size() > 1 && !place_of.contains(before[index].name))
            Refuse(Invalid("the module has no parameter ", before[index].name, ", so ", OpenOrderCheck().message));
        }
        std::vector<size_t> owners = holders;
        std::ranges::sort(owners, {}, [&](size_t index) { return place_of[before[index].name]; });
        for (size_t i = 0; i < holders.size(); ++i) moved[holders[i]] = owners[i];
      }
      for (size_t& index : group.parameters) index = moved[index];
    }
  }
  for (const auto& [holder, owner] : moved) {
    run.parameters[owner].missed_updates = before[holder].missed_updates;
    // An average was saved under its weight's name.
    for (const auto& [slot, tensor] : before[holder].slots) {
      if (slot != "average") run.parameters[owner].slots[slot] = tensor;
    }
  }
  std::erase_if(run.checks, [](const Check& check) { return check.name == OpenOrderCheck().name; });
  return moved;
}

}  // namespace onnx_resume
