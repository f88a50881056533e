// The zips of stable-baselines3: the agent's attributes as JSON, and a torch.save file for each state dict.
#include <absl/strings/match.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include "converters/containers/archive.h"
#include "converters/torch/export.h"
#include "converters/torch/libraries/libraries.h"

namespace onnx_resume::torch {
namespace {

constexpr const char* kPolicyFile = "policy.pth";

bool IsOfTargetNetwork(const NamedWeight& weight) { return absl::StrContains(weight.names[0], "_target."); }

// As one checkpoint: the policy with the agent's own tensors, and each optimizer under its file's name.
const Pickled& AgentIn(const Members& members, PickleStore& store) {
  Pickled& root = store.Add({.kind = Pickled::Kind::kDict});
  Pickled& policy = store.Add({.kind = Pickled::Kind::kDict});
  root.entries.emplace_back(&store.AddText("policy"), &policy);
  for (const auto& [file, bytes] : members) {
    std::string_view name = file;
    if (!absl::ConsumeSuffix(&name, ".pth")) continue;
    const Pickled* saved = At(file, [&] { return &ReadTorchSave(bytes, store); });
    if (name == "policy" || name == "pytorch_variables") {
      policy.entries.insert(policy.entries.end(), saved->entries.begin(), saved->entries.end());
    } else {
      root.entries.emplace_back(&store.AddText(std::string(name)), saved);
    }
  }
  return root;
}

// "actor.optimizer" has the weights of the policy's `actor`, and "ent_coef_optimizer" has log_ent_coef.
void LimitToOwnWeights(StoredOptimizer& optimizer) {
  const std::string owner(absl::StripSuffix(optimizer.key, "optimizer"));
  optimizer.may_train = [owner](const NamedWeight& weight) {
    const std::string& name = weight.names[0];
    if (owner == "ent_coef_" || name == "log_ent_coef") return owner == "ent_coef_" && name == "log_ent_coef";
    return !IsOfTargetNetwork(weight) && (owner == "policy." || name.starts_with(owner));
  };
}

}  // namespace

bool IsStableBaselines(const Input& input) {
  if (!LooksLikeZip(input.bytes.view())) return false;
  // Its first member shows it also in a file that is cut short.
  if (input.bytes.view().substr(0, 64).find("data{\n    \"policy_class\"") != std::string_view::npos) return true;
  // The directory of a PyTorch file may be long, and its first member shows what it is.
  if (input.bytes.view().substr(0, 512).find("/data.pkl") != std::string_view::npos) return false;
  bool found = false;
  const auto note = [&](std::string_view name, uint64_t) {
    found |= name == kPolicyFile;
    return MemberUse::kNot;
  };
  return Attempt([&] { ReadZip(input.bytes, note); }).ok() && found;
}

Reader OpenStableBaselines(const Input& input, const ExportOptions& options) {
  Members members = ReadZip(input.bytes, [](std::string_view name, uint64_t) {
    return name.ends_with(".pth") ? MemberUse::kLazily : MemberUse::kVerified;
  });
  if (!members.contains(kPolicyFile) || !members.contains("data"))
    Refuse(Corrupt("it lacks its policy or its `data`. Save the agent again."));
  // The tensors are views of the inner files, which have their own checksums.
  PickleStore store;
  Checkpoint checkpoint = FindParts(AgentIn(members, store), options.ignore_keys);
  const Json data = At("data", [&] { return ParseJson(members["data"].view()); });
  checkpoint.written_by =
      absl::StrCat("stable-baselines3 ", members["_stable_baselines3_version"].view().substr(0, 20));
  checkpoint.keeps_model_order = true;
  checkpoint.has_copies = true;
  const Json& limit = Member(data, "max_grad_norm");
  checkpoint.clip_global_norm = limit.is_number() ? limit.get<double>() : 0;

  // Such as "<class 'torch.optim.adamw.AdamW'>".
  const Strings named = absl::StrSplit(TextMember(Member(data, "policy_kwargs"), "optimizer_class"), '\'');
  for (StoredOptimizer& optimizer : checkpoint.optimizers) {
    LimitToOwnWeights(optimizer);
    optimizer.class_name = named.size() == 3 && optimizer.key != "ent_coef_optimizer" ? named[1] : "torch.optim.Adam";
    optimizer.library_scheduler = [rate = Member(data, "learning_rate")](const ScheduleQuery& q) {
      if (!rate.is_number()) Refuse(Unsupported("the agent's learning_rate is a function."));
      return LibrarySchedule{std::vector(q.groups.size(), Scheduled{rate.get<double>()})};
    };
  }
  if (std::ranges::any_of(checkpoint.weights, IsOfTargetNetwork))
    checkpoint.evidence.emplace_back("The target networks are kept as they are. Updating them is up to your loop.");
  return ReaderOf(std::move(checkpoint));
}

}  // namespace onnx_resume::torch
