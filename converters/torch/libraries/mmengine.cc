// The checkpoints of MMEngine's Runner.
#include <absl/strings/str_replace.h>

#include "base/text.h"
#include "converters/config/config.h"
#include "converters/torch/libraries/libraries.h"

namespace onnx_resume::torch {
namespace {

// The config is Python text. This gives the value after `key=`, without white space; or "" if it has no such key.
std::string SettingIn(const std::string& config, std::string_view key) {
  size_t begin = 0;
  do {
    begin = config.find(absl::StrCat(key, "="), begin + 1);
  } while (begin != std::string::npos && std::string_view("(,\n").find(config[begin - 1]) == std::string_view::npos);
  if (begin == std::string::npos) return "";
  begin += key.size() + 1;
  size_t end = begin;
  for (int depth = 0; end < config.size(); ++end) {
    const char each = config[end];
    depth += each == '(' || each == '[' ? 1 : each == ')' || each == ']' ? -1 : 0;
    if (depth < 0 || (depth == 0 && (each == ',' || each == '\n'))) break;
  }
  return absl::StrReplaceAll(config.substr(begin, end - begin), {{"\n", ""}});
}

Json NumberIn(const std::string& config, std::string_view key) {
  const std::string text = SettingIn(config, key);
  const std::optional<double> number = ParseNumber(text);
  return number ? Json(*number) : Json();
}

void TakeClipping(const std::string& wrapper, Checkpoint& checkpoint) {
  const std::string clipping = SettingIn(wrapper, "clip_grad");
  const Json limit = NumberIn(clipping, "max_norm");
  if (clipping.empty() || clipping == "None") {
    checkpoint.clip_global_norm = 0;
  } else if (limit.is_number() && (SettingIn(clipping, "norm_type").empty() || NumberIn(clipping, "norm_type") == 2)) {
    checkpoint.clip_global_norm = limit;
  } else {
    checkpoint.questions.push_back(
        {"It clipped with " + clipping +
             ", which a run from a checkpoint cannot. To continue with another clipping, or 0 for none:",
         "clip-global-norm",
         {"N"}});
  }
}

// The decay of an EMAHook that has nothing else set.
std::optional<double> DecayOfHook(const std::string& hooks) {
  const size_t type = hooks.find("type='EMAHook'");
  const size_t begin = type == std::string::npos ? type : hooks.rfind("dict(", type);
  if (begin == std::string::npos) return std::nullopt;
  const std::string hook = hooks.substr(begin, hooks.find(')', type) - begin);
  for (const char* key : {"ema_type", "interval", "begin_iter", "begin_epoch"}) {
    if (!SettingIn(hook, key).empty()) return std::nullopt;
  }
  const Json momentum = NumberIn(hook, "momentum");
  return 1 - (momentum.is_number() ? momentum.get<double>() : 0.0002);
}

}  // namespace

void TakeMMEngine(const Pickled& root, Conventions& conventions) {
  const Pickled& meta = root["meta"];
  if (!meta["mmengine_version"].is(Pickled::Kind::kText)) return;
  Checkpoint& checkpoint = conventions.checkpoint;
  checkpoint.written_by = absl::StrCat("MMEngine ", meta["mmengine_version"].text.substr(0, 6));
  checkpoint.keeps_model_order = true;
  conventions.understood = {"meta", "message_hub", "ema_state_dict.steps"};

  const std::string config = "\n" + absl::StrReplaceAll(meta["cfg"].text, {{" ", ""}});
  const std::string wrapper = SettingIn(config, "optim_wrapper");
  if (!wrapper.empty()) TakeClipping(wrapper, checkpoint);
  checkpoint.optimizer_name = absl::StrReplaceAll(SettingIn(SettingIn(wrapper, "optimizer"), "type"), {{"'", ""}});
  const Json counts = NumberIn(wrapper, "accumulative_counts");
  const int64_t accumulated = counts.is_number() ? std::max<int64_t>(WholeSteps(counts), 1) : 1;
  if (accumulated > 1)
    checkpoint.evidence.emplace_back("Each update came from several batches. Give a step here the rows of them all.");
  const int64_t batches = WholeSteps(static_cast<double>(meta["iter"].integer));
  checkpoint.batches = batches / accumulated;
  checkpoint.scaler = ToJson(root["optimizer"]["loss_scaler"]);
  if (checkpoint.scaler.empty()) checkpoint.scaler = nullptr;

  // EMAHook exchanges the two as it saves.
  if (!root["ema_state_dict"].is(Pickled::Kind::kNone)) {
    conventions.trained = "ema_state_dict";
    conventions.average = "state_dict";
    if (accumulated == 1) conventions.average_decay = DecayOfHook(SettingIn(config, "custom_hooks"));
  }

  const Pickled& schedulers = root["param_schedulers"];
  if (!schedulers.is(Pickled::Kind::kList) || schedulers.items.empty() || conventions.is_left_out("param_schedulers"))
    return;
  conventions.understood.insert("param_schedulers");
  const Pickled& plan = root["message_hub"]["runtime_info"];
  const int64_t all_batches = plan["max_iters"].integer;
  const int64_t epochs = plan["max_epochs"].integer;
  const bool is_planned = epochs > 0 && all_batches >= epochs && all_batches % epochs == 0;
  conventions.scheduler = MMEngineScheduler(
      ToJson(schedulers), batches, is_planned ? std::optional(all_batches / epochs) : std::nullopt, accumulated);
}

}  // namespace onnx_resume::torch
