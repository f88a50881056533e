// What the parts of the TensorFlow 1 reader share.
#pragma once

#include <set>

#include "converters/assemble/assembly.h"
#include "converters/tensorflow/graph.h"

namespace onnx_resume::tf1 {

struct Session {
  const TfGraph& graph;
  Assembly& assembly;
  std::map<int, Tensor> saved = {};  // By the variable's node.

  std::vector<int> train_ops = {};
  std::optional<int> counter = {};  // The variable that counts the steps.
  std::set<int> trained = {};
  std::set<int> optimizer_state = {};       // Variables that are no weights.
  std::set<int> updates = {};               // The nodes that the optimizers account for.
  std::vector<Port> gradients = {};         // Before any clipping.
  std::map<int, size_t> parameter_of = {};  // By the variable's node.
  std::set<std::string> used_feeds = {};

  // What the user says that the loop feeds the placeholder, or null.
  const Json& FeedOf(const TfNode& placeholder);
  // The nodes that change a variable, apart from its initializer and the Saver.
  std::vector<int> WritersOf(int variable) const;
};

// A scalar that may follow the step, as a learning rate does.
Scheduled ScheduledAt(Port port, Session& session);
double NumberAt(Port port, Session& session);

// The clipping between a gradient and its update. Each of `gradients` becomes the one that tf.gradients gave.
std::vector<Spec> ClippingOf(std::vector<Port>& gradients, Session& session);

// Adds the weights to the run, and its optimizers too unless those are replaced.
void ReadTraining(Session& session);

// The tensor whose gradient the optimizers follow.
Port LossOf(const Session& session);
// Where the last layers' results first meet other `data`. The loss itself, if they never do.
std::vector<Port> PredictionsBefore(Port loss, const std::set<int>& data, const TfGraph& graph);

std::unique_ptr<Network> BuildNetwork(Session& session);

// What follows the variable among the inputs of Apply<name>: @slot, setting, or one of the reader's own words.
struct ApplyEntry {
  std::string_view name;
  Spec rule;
  std::string_view inputs;
};
const std::vector<ApplyEntry>& ApplyEntries();

}  // namespace onnx_resume::tf1
