#include "converters/torch/trainer.h"

#include <absl/strings/ascii.h>

#include <algorithm>

#include "base/refusal.h"
#include "converters/config/config.h"

namespace onnx_resume::torch {
namespace {

Json ScheduleOf(Config& arguments, const Json& state) {
  const std::string kind = arguments.Text("lr_scheduler_type", "linear");
  Json kwargs = arguments.Get("lr_scheduler_kwargs");
  if (!kwargs.is_object() || kind.starts_with("constant")) kwargs = Json::object();
  const double steps = arguments.Number("warmup_steps", 0);
  const double ratio = arguments.Number("warmup_ratio", 0);
  kwargs["total"] = Member(state, "max_steps");
  if (kind != "constant") kwargs["warmup"] = steps > 0 ? Json(steps) : ratio == 1 ? kwargs["total"] : Json(ratio);
  return {{"name", kind}, {"kwargs", kwargs}};
}

}  // namespace

void TakeTrainerArguments(Checkpoint& checkpoint, ExportOptions& options, Run& run) {
  if (!checkpoint.trainer || checkpoint.trainer->arguments.is_null()) return;
  Config arguments(checkpoint.trainer->arguments);
  if (arguments.Number("neftune_noise_alpha", 0) != 0)
    Refuse(Unsupported("the Trainer adds NEFTune noise to the embeddings, which is not in the graph."));
  const auto is_lambda = [](const StoredOptimizer& each) {
    return !each.library_scheduler && (each.schedulers.empty() || each.schedulers[0].contains("lr_lambdas"));
  };
  if (options.schedule.is_null() && !checkpoint.optimizers.empty() && is_lambda(checkpoint.optimizers[0])) {
    options.schedule = ScheduleOf(arguments, checkpoint.trainer->state);
  }
  // Under DeepSpeed, only its own config clips.
  if (!checkpoint.clip_global_norm) checkpoint.clip_global_norm = arguments.Number("max_grad_norm", 0);
  checkpoint.label_smoothing = arguments.Number("label_smoothing_factor", 0);
  const Json& processes = Member(arguments.Get("distributed_state"), "num_processes");
  const int64_t parts =
      arguments.Int("gradient_accumulation_steps", 1) * (processes.is_number() ? processes.get<int64_t>() : 1);
  run.Conclude("The Trainer's arguments give the clipping and the schedule.");
  if (!options.no_graph && !options.loss_factor) {
    run.Ask(
        {"Did the Trainer divide the loss by something other than the number of labels? For GPT-2 on rows of T tokens "
         "the factor is (T - 1) / T; for a classifier it may be the number of accumulated batches.",
         "loss-factor",
         {"N"},
         "The Trainer's loss is that of --loss."});
  }
  if (const int64_t rows = checkpoint.trainer->state.value("train_batch_size", int64_t{0}); parts > 1) {
    run.Conclude(absl::StrCat("The Trainer made each update from ", parts,
                              " batches. A step here is one update, so use --batch-size ", rows * parts, "."));
  }
  if (arguments.Flag("bf16") || arguments.Flag("fp16"))
    checkpoint.precision = arguments.Flag("bf16") ? "mixed_bfloat16" : "mixed_float16";
}

bool TrainerExemptsFromDecay(const NamedWeight& weight) {
  const std::string name = absl::AsciiStrToLower(weight.names[0]);
  const bool scales = weight.value.shape().size() == 1 && name.ends_with(".weight");
  return scales || std::ranges::any_of(std::array{"bias", "layernorm", "rmsnorm", ".norm.", "_norm."},
                                       [&](const char* word) { return name.find(word) != std::string::npos; });
}

ModelHints HintsOf(const TrainerFiles& files) {
  const auto integer = [&](const char* key) {
    const Json& value = Member(files.model_config, key);
    return value.is_number_integer() ? std::optional(value.get<int64_t>()) : std::nullopt;
  };
  ModelHints hints{"", integer("vocab_size"), integer("pad_token_id")};
  for (const char* key : {"hidden_dropout_prob", "attention_probs_dropout_prob", "resid_pdrop", "embd_pdrop",
                          "attn_pdrop", "attention_dropout", "dropout", "dropout_rate"}) {
    if (const Json& rate = Member(files.model_config, key); hints.dropout.empty() && rate.is_number() && rate > 0)
      hints.dropout = absl::StrCat(key, " in config.json");
  }
  return hints;
}

std::string TiedHeadName(const TrainerFiles& files, const NamedWeight& table) {
  const Json& architectures = Member(files.model_config, "architectures");
  const std::string model = architectures.empty() ? "" : architectures.front().get<std::string>();
  const bool has_head = model.ends_with("LMHeadModel") || model.ends_with("ForCausalLM");
  const Shape& shape = table.value.shape();
  const bool is_tokens = shape.size() == 2 && Member(files.model_config, "vocab_size") == shape[0] &&
                         (table.names[0].ends_with("wte.weight") || table.names[0].ends_with("embed_tokens.weight"));
  return has_head && is_tokens && Member(files.model_config, "tie_word_embeddings") != false ? "lm_head.weight" : "";
}

}  // namespace onnx_resume::torch
