#include "converters/torch/optimizer/new_optimizer.h"

#include "base/refusal.h"
#include "converters/config/options.h"
#include "converters/torch/optimizer/classes.h"
#include "converters/torch/optimizer/schedulers.h"

namespace onnx_resume::torch {
namespace {

Json AsCall(const Json& given) { return given.is_string() ? ParseCall(given.get<std::string>()) : given; }

StoredOptimizer NewState(const OptimizerClass& type, const Json& kwargs,
                         const std::array<std::vector<size_t>, 2>& groups, const Checkpoint& checkpoint) {
  Json options = CompleteOptions(type, kwargs.is_null() ? Json::object() : kwargs);
  if (type.name != "Muon") options.emplace("maximize", false);
  Config config(options);
  ReadGroup(type, config);
  config.Finish();
  StoredOptimizer stored{"optimizer", type.FullName()};
  for (size_t number = 0; const std::vector<size_t>& weights : groups) {
    Json group = options;
    if (group.contains("weight_decay")) options["weight_decay"] = 0.0;
    for (const size_t weight : weights) {
      group["params"].push_back(number++);
      group["param_names"].push_back(checkpoint.weights[weight].names[0]);
    }
    if (!weights.empty()) stored.groups.push_back(std::move(group));
  }
  return stored;
}

}  // namespace

bool AddStockOptimizer(const std::vector<size_t>& decayed, const std::vector<size_t>& exempt, ExportOptions& options,
                       Checkpoint& checkpoint) {
  const Json given = AsCall(options.optimizer);
  const bool is_chain = TextMember(given, "dialect") == "torch";
  const OptimizerClass* named = FindOptimizerClass(TextMember(given, "name"));
  if (!is_chain && (!named || !OwnSettingsAmong(*named, Member(given, "kwargs")).empty())) return false;
  std::vector<StoredOptimizer>& optimizers = checkpoint.optimizers;
  for (const Json& link : is_chain ? Member(given, "chain") : Json::array({given})) {
    const std::string name = TextMember(link, "name");
    At(name, [&] {
      Config kwargs(Member(link, "kwargs"));
      if (const OptimizerClass* type = FindOptimizerClass(name); type && optimizers.empty()) {
        optimizers.push_back(NewState(*type, Member(link, "kwargs"), {decayed, exempt}, checkpoint));
      } else if (name.ends_with("clip_grad_norm_")) {
        options.clip_global_norm = kwargs.Number("max_norm");
        kwargs.Finish();
      } else if (const Json state = optimizers.empty() ? Json() : NewSchedulerState(link, optimizers[0].groups);
                 !state.is_null()) {
        optimizers[0].schedulers.push_back(state);
        for (Json& group : optimizers[0].groups) group["initial_lr"] = group["lr"];
      } else {
        Refuse(Unsupported("a new run takes clip_grad_norm_, one optimizer, and schedulers after it."));
      }
    });
  }
  if (optimizers.empty()) Refuse(Invalid("the chain of --optimizer has no optimizer."));
  return true;
}

}  // namespace onnx_resume::torch
