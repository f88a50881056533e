// Lowering: from ONNX's training operators, which no runtime executes, to operators that every runtime has.
#pragma once

#include <memory>
#include <optional>

#include "onnx_ext/graph/builder.h"
#include "optimizers/run.h"

namespace onnx_resume {

class Importer;

struct LowerOptions {
  bool dropout = true;
  // The caller drops a step that fails a check, so the next state need not be the old one then.
  bool obeys_checks = false;
  // Inputs with a default that will be fed all the same.
  std::set<std::string> fed = {};
  // The batch is one of several for an update. After it, the data has its number, its share, and the sum so far of
  // each gradient. The step goes on with the new sums.
  bool in_parts = false;
  // The step will be made portable, so it checks that its integers are small.
  bool checks_integers = false;
  // Builds some nodes in another way, as for Importer::Intercept.
  std::function<Values(const Node&, const Values& inputs)> intercept = {};
};

// One training step in a builder.
struct TrainingStep {
  struct State {
    std::string name;
    Tensor saved;
    Value now;
    Value next;
  };

  std::unique_ptr<GraphBuilder> builder;
  Values data;  // The model's inputs, then the algorithm's.
  size_t model_input_count = 0;
  size_t required_count = 0;  // The others have a default.
  std::vector<State> state;
  std::vector<std::pair<Value, Tensor>> fixed;  // Initializers that no step changes, such as frozen weights.
  Value loss;                                   // Absent in a run without a forward graph.
  Value rate;                                   // Absent if a foreign graph does not show it.
  Values gradients;
  Values outputs;  // Of the inference model.
  Values predictions;
  std::vector<std::pair<Check, Value>> checks;  // Each with the bool that says whether it holds.
  std::map<std::string, int64_t> opsets;
  std::set<std::string> reserved_names;  // For the loss, the checks and the next state.
  bool takes_nan = false;                // Its update deals with gradients that are not finite.
  bool has_small_counters = false;       // So a double holds each of its integers, as in any run of ours.
};

// The model must have passed ValidateTraining.
TrainingStep LowerStep(const Model& model, const LowerOptions& options);

// Refuses unless LowerStep would succeed on a run that we have just built.
void CheckLowers(Model model);

using NamedValues = std::vector<std::pair<std::string, Value>>;

// An ordinary model of some of the step's values. An output gets another name if its own is taken.
Model ModelOf(TrainingStep& step, const Values& inputs, const NamedValues& outputs);

// For a model without training_info that has training operators in its graph. It keeps its inputs and outputs.
Model LowerInPlace(const Model& model, bool dropout);

// A normalized model, imported again, with the same inputs and outputs.
Model Rebuilt(const Model& normalized, bool dropout, absl::FunctionRef<void(Importer&)> prepare);

// A model of the nodes that `outputs` need. Each of `fixed` that they read becomes an initializer.
Model ModelOf(const GraphBuilder& builder, const std::map<std::string, int64_t>& opsets, const Values& inputs,
              const std::vector<std::pair<Value, Tensor>>& fixed, const Values& outputs);

}  // namespace onnx_resume
