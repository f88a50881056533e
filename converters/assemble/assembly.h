// What a source's reader and the neutral step in assemble.h tell each other.
#pragma once

#include <functional>
#include <memory>

#include "converters/assemble/export_options.h"
#include "converters/assemble/objective.h"
#include "converters/assemble/side_copies.h"
#include "converters/config/options.h"
#include "converters/graph/forward.h"

namespace onnx_resume {

// A file, a folder or the prefix of several files; or else what a host has gathered of a live training loop.
struct Input {
  std::filesystem::path path = {};
  Bytes bytes = {};  // Of a file.
  Json state = {};   // In it, a tensor is its index in `tensors`.
  std::vector<NamedTensor> tensors = {};

  const Tensor& TensorAt(const Json& index) const { return tensors.at(index.get<size_t>()).tensor; }
};

// The weights that a new optimizer trains: those with weight decay, and those without.
using ChosenWeights = std::array<std::vector<size_t>, 2>;

// Optimizers that only the graph can complete, since it shows the order of the weights or how each is used.
class PendingOptimizers {
 public:
  virtual ~PendingOptimizers() = default;
  // Takes the new optimizer of --optimizer and returns true, if that is in this dialect.
  virtual bool StartNew(const ChosenWeights& /*chosen*/) { return false; }
  // Once the graph is bound. Returns the weights that are known by now to be trained.
  virtual std::vector<size_t> PlaceState() { return {}; }
  // Once the network is built.
  virtual void AddToRun() = 0;
};

// What an exporter has lost of a model, and the source can put back. This one takes the graph as it is written.
class GraphRepairs {
 public:
  virtual ~GraphRepairs() = default;
  // How to get a graph that has every trained weight.
  virtual std::string Remedy() const { return "Give each initializer the name of its parameter."; }
  // Before the graph is bound.
  virtual void Prepare(SourceGraph& /*graph*/) {}
  virtual ForwardHooks Hooks() { return {}; }
  // Refuses or asks about what may still be missing. It may also set the loss.
  virtual void Finish(Forward& /*forward*/) {}
};

// What a source shows of the loop around its optimizer.
struct LoopEvidence {
  enum class Clipping : uint8_t { kInOptimizer, kUnknown, kNone };

  Clipping clipping = Clipping::kInOptimizer;
  std::optional<bool> has_stepped = {};
  int64_t updates = 0;
  bool may_accumulate = false;  // A layer may have seen several batches for each update.
};

// A run in the making.
struct Assembly {
  // A reader fills in those that the user has left out, if its source records them.
  ExportOptions options;

  // From the reader: the run's source and its weights. Its optimizers are in the run too, or else pending.
  Run run = {};
  std::vector<NamedWeight> weights = {};  // Needed only if a weight has several names.
  std::unique_ptr<PendingOptimizers> pending = {};
  std::string lacks_optimizer = {};  // If so, the cause and the remedy.
  LoopEvidence loop = {};
  std::optional<SavedAverage> average = {};
  // A source may build its own network, or hold a graph. Otherwise that is the graph of --graph.
  std::unique_ptr<Network> network = {};
  std::unique_ptr<SourceGraph> graph = {};
  std::unique_ptr<GraphRepairs> repairs = std::make_unique<GraphRepairs>();
  bool needs_graph = true;  // Unless --no-graph is given.

  // From the neutral step, in this order.
  bool is_graph_alone = false;
  Strings listed_order = {};  // The optimizer's, if --param-names gives it.
  Binding binding = {};
  std::vector<bool> frozen = {};    // For each weight, whether --freeze names it.
  std::vector<bool> unfrozen = {};  // The same for --train.
  std::vector<Use> uses = {};

  void TakeWeights(std::vector<NamedWeight> named);
  // In the source, and then in the graph.
  Strings NamesOf(size_t weight) const;
};

// Holds a source that has been read, and gives it to an assembly. A call may use it up; a copy does not.
using Reader = std::function<void(Assembly&)>;

// For a source that says all about its optimizers. It may come without a graph.
Reader ReaderOf(Run run);

}  // namespace onnx_resume
