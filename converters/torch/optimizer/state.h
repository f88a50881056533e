// Puts the optimizers of a PyTorch checkpoint into a Run, as one optimizer with all their groups.
#pragma once

#include "converters/assemble/export_options.h"
#include "converters/assemble/objective.h"
#include "converters/config/options.h"
#include "converters/torch/checkpoint.h"
#include "converters/torch/optimizer/classes.h"
#include "converters/torch/optimizer/numbering.h"

namespace onnx_resume::torch {

class StateReader {
 public:
  // The run's parameters are the checkpoint's weights. `frozen` has a flag for each.
  StateReader(Checkpoint& checkpoint, const ExportOptions& options, const std::vector<bool>& frozen, Run& run);

  // Finds each parameter's weight and gives it its slots. Returns the trained weights.
  // `binding` is null without a graph, and `names` are those of --param-names.
  std::vector<size_t> Place(const SourceGraph* graph, const Binding* binding, const Strings& names);

  // Adds the optimizer. Returns what `import` needs to write the optimizers' state dicts again.
  // `goes_on` flags the weights of --train.
  Json Finish(const std::vector<Use>& uses, const std::vector<bool>& goes_on, bool has_graph);

  // The weights that an optimizer has, and that have never had a gradient while others have.
  std::vector<size_t> IdleWeights() const;

  // Nothing if no optimizer counts them.
  std::optional<int64_t> updates() const { return updates_; }
  // Whether weights of one shape may still have each other's slots.
  bool has_open_order() const { return has_open_order_; }
  // Nothing if only plain SGD could tell, which keeps no state.
  std::optional<bool> HasStepped() const;

 private:
  // What goes with each entrant.
  struct Entry {
    size_t optimizer;
    std::string id;
    std::string name;    // If the checkpoint has it.
    const Slots* slots;  // Null if it was never updated.
    std::optional<int64_t> step;
  };

  void ReadOptimizer(size_t index);
  void ReadTraced(size_t index, const Traced& traced);
  Group& AddGroup(Group group);
  std::string ClassName(size_t index) const;
  void PlaceByName(const Strings& listed);
  void PlaceByNumber(const SourceGraph* graph, const Binding* binding);
  void TakeSlots(const Entrant& entrant, const Entry& entry);
  void AskOnMissedUpdates(const std::vector<bool>& goes_on, bool has_graph) const;
  void KeepSparseRows(size_t weight, Use use);

  Checkpoint& checkpoint_;
  const ExportOptions& options_;
  const std::vector<bool>& frozen_;
  Run& run_;
  Optimizer optimizer_{"optimizer"};
  std::vector<const OptimizerClass*> classes_;  // Null for one that was traced.
  std::vector<Entrant> entrants_;
  std::vector<Entry> entries_;
  std::optional<int64_t> updates_;
  bool has_open_order_ = false;
};

}  // namespace onnx_resume::torch
