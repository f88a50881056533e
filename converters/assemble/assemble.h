// The one step from what any source holds to a Run and its Network: binding to a graph, named losses, freezing, a new
// optimizer, clipping and overridden schedules.
#pragma once

#include <future>

#include "converters/assemble/assembly.h"
#include "converters/assemble/named_losses.h"
#include "converters/config/recipe.h"

namespace onnx_resume {

// Options may name things in any framework's words, whatever the source is.
struct Vocabulary {
  OtherLoss other_loss;
  Recipe (*optimizer)(const Json& given);
  std::vector<Spec> (*schedule)(const Json& call, double peak);
  Json (*schedule_call)(const Json& call);  // As its library spells it.
  // For a new optimizer that `import` is to write back as the class that was named.
  std::unique_ptr<PendingOptimizers> (*classes)(Assembly&);
};

struct Exported {
  Run run;
  std::unique_ptr<Network> network;
  bool omits_optimizer = false;  // The source has one, and `weights_only` has left it out.
};

// The run may still have open questions.
Exported Assemble(const Reader& read, const ExportOptions& options, const Vocabulary& vocabulary);

// Takes a weight out of its group, with its slots.
void FreezeIf(Run& run, absl::FunctionRef<bool(size_t weight)> is_frozen);

// As PyTorch's clip_grad_norm_, before or after the steps that the optimizer has already. 0 is for none.
void ClipInLoop(double limit, bool comes_first, Run& run);

// The run file's content. Nothing is returned that could not be trained.
Model TrainableModel(const Run& run, std::unique_ptr<Network> network);
// The checks of TrainableModel. For a large graph they run in another thread, and the future throws their refusal.
std::future<void> StartChecking(const Model& model);

}  // namespace onnx_resume
