#include "converters/torch/optimizer/class_of.h"

#include <algorithm>

#include "base/refusal.h"

namespace onnx_resume::torch {
namespace {

using SlotNames = std::set<std::string>;

bool Decays(const StoredOptimizer& stored) {
  return std::ranges::any_of(stored.groups, [](const Json& group) { return group.value("weight_decay", 0.0) != 0; });
}

bool MayBeAdamW(const OptimizerClass& shown, const StoredOptimizer& stored) {
  return shown.name == "Adam" && !stored.groups[0].contains("decoupled_weight_decay");
}

// The weight decay of bitsandbytes depends on the device. Only a Trainer records that.
const OptimizerClass& OnItsDevice(const OptimizerClass& type, const Checkpoint& checkpoint, Run& run) {
  const Json gpus = checkpoint.trainer ? Member(checkpoint.trainer->arguments, "_n_gpu") : Json();
  if (type.name == "Lion" && gpus != 0) {
    run.Ask(
        {"On CUDA, bitsandbytes' Lion added its weight decay to the gradient until July 2026, which a run does "
         "not. Was yours newer, or on the CPU?",
         "optimizer",
         {type.FullName()}});
  }
  if (type.module != "bitsandbytes.cuda") return type;
  if (gpus.is_null()) {
    run.Ask({"Did bitsandbytes run on a device other than CUDA? Its weight decay differs there.",
             "optimizer",
             {"bitsandbytes.cpu.AdamW"},
             "bitsandbytes ran on CUDA."});
  }
  return gpus == 0 ? *FindOptimizerClass("bitsandbytes.cpu.AdamW") : type;
}

// A script may have been given another optimizer than its arguments name, so a name only decides what the state cannot.
const OptimizerClass& ShownClass(const StoredOptimizer& stored, const SlotNames& slots, const Checkpoint& checkpoint,
                                 Run& run) {
  const OptimizerClass* called = ClassCalled(checkpoint.optimizer_name, slots);
  const auto recognized = Attempt([&] { return &RecognizeOptimizer(stored.groups, slots); });
  const OptimizerClass& shown = !recognized.ok() && called && !slots.empty() ? *called : *OrRefuse(recognized);
  if (!Decays(stored)) return shown;
  if (!MayBeAdamW(shown, stored)) return OnItsDevice(shown, checkpoint, run);
  if (called && (called->name == "Adam" || called->name == "AdamW")) {
    run.Conclude("The checkpoint calls its optimizer " + checkpoint.optimizer_name + ".");
    return *called;
  }
  run.Ask({"This PyTorch writes the same state for Adam and AdamW, whose weight decay differs. Which is it?",
           "optimizer",
           {"adam|adamw"}});
  return shown;
}

}  // namespace

const OptimizerClass& ClassOf(const StoredOptimizer& stored, const Checkpoint& checkpoint, const ExportOptions& options,
                              Run& run) {
  if (!stored.class_name.empty()) {
    const OptimizerClass* type = FindOptimizerClass(stored.class_name);
    if (type) return *type;
    if (options.optimizer.is_null())
      Refuse(Unsupported("the optimizer ", stored.class_name,
                         " is custom code. If one in torch.optim has the same update rule, name it with --optimizer."));
  }
  SlotNames slots;
  for (const auto& [id, own] : stored.state) {
    for (const auto& [name, tensor] : own) slots.insert(name);
  }
  if (slots.contains("qmap1")) {
    Refuse(Unsupported(
        "its optimizer state is bitsandbytes' 8-bit one, which is rounded block by block after every update, and a run "
        "would not be. To continue with a new optimizer, add --fresh-optimizer --optimizer adamw:lr=N."));
  }
  if (options.optimizer.is_null()) return ShownClass(stored, slots, checkpoint, run);
  const OptimizerClass* named =
      options.optimizer.is_string() ? FindOptimizerClass(options.optimizer.get<std::string>()) : nullptr;
  if (!named)
    Refuse(
        Invalid("the checkpoint has the optimizer's settings, so --optimizer can only name its class, such as adamw. "
                "For another optimizer, add --fresh-optimizer."));
  const auto shown = Attempt([&] { return &RecognizeOptimizer(stored.groups, slots); });
  if (!shown.ok() || (MayBeAdamW(**shown, stored) && named->name == "AdamW")) return *named;
  if (named->module != "torch.optim" && named->slots == (*shown)->slots) return *named;
  if (!(*shown)->name.starts_with(named->name) && checkpoint.optimizers.size() == 1) {
    Refuse(Invalid("the optimizer's state is that of ", (*shown)->name, ", not of ", named->name,
                   ". To change the optimizer, add --fresh-optimizer."));
  }
  return Decays(stored) ? OnItsDevice(**shown, checkpoint, run) : **shown;
}

}  // namespace onnx_resume::torch
