// Builds a Keras model's graph from its config, by calling each layer as Keras would.
#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "converters/keras/dialect.h"
#include "onnx_ext/run/network.h"

namespace onnx_resume::keras {

// A tensor with what Keras attaches to it.
struct Flow {
  Value value;
  Value mask = {};    // bool, usually without the last axis.
  Value logits = {};  // What a softmax or a sigmoid made `value` from.
};
using Flows = std::vector<Flow>;

// The arguments of a call. In `args` and `kwargs` a tensor is {"__flow__": its index in `flows`}.
struct Arguments {
  Json args = Json::array();
  Json kwargs = Json::object();
  Flows flows = {};

  Json Refer(const Flow& flow);
  // The tensors in any nesting of lists and dicts, in Keras's order.
  Flows FlowsIn(const Json& nested) const;
};

// Where a layer is in the model.
struct Place {
  std::vector<int> order = {};  // Sorting by it gives the order of model.weights.
  std::string path = {};        // The names of the layers around it and its own, each with a slash after it.
  std::string scope = {};       // The same as Keras 3 has it in variable.path: without functional models.
  std::string attribute = {};   // How a wrapper reaches it, such as "forward_layer/".
  bool trainable = true;
};

struct WeightSpec {
  std::string name;
  std::string keras_path;
  std::string layer;     // The name of the layer that owns it.
  std::string sublayer;  // The attributes from the outermost layer that is no model, such as "forward_layer/cell".
  std::vector<int> order;
  Shape shape;
  bool trainable;
  Json regularizer;
  Json constraint;
};

// One pass over a model, for inference or for training.
class Tracer {
 public:
  struct Hooks {
    std::function<Value(const WeightSpec&)> weight;  // As float32.
    onnx_resume::Run* run;                           // For what the layers find, ask and assume.
  };

  Tracer(const Json& model, Dialect dialect, Network& network, Hooks hooks);

  // The model's input layers, as graph inputs.
  Flows DeclareInputs();
  Flows Run(const Flows& inputs, bool training);
  Flows Call(const Json& layer, Place place, Arguments arguments, bool training);

  const Dialect& dialect() const { return dialect_; }
  Network& network() { return *network_; }
  const Hooks& hooks() const { return hooks_; }

  // What the pass leaves besides its outputs. The maps are keyed by the names of weights.
  bool has_trained_weights = false;  // Among those that were asked for so far.
  Values penalties;
  std::map<std::string, Value> statistics;
  std::map<std::string, std::vector<Network::Lookup>> lookups;
  std::set<std::string> policies;

 private:
  Flows CallLayer(const Json& layer, const Place& place, Arguments arguments, bool training);
  Flows CallSequential(const Json& model, const Place& place, Flows flows, bool training);
  void FindSharedLayers(const Json& model, const Place& place);

  const Json& model_;
  Dialect dialect_;
  Network* network_;
  Hooks hooks_;
  std::map<std::string, Place> first_place_of_shared_;
};

bool IsModel(const Json& layer);
// The layers of a Sequential or functional model.
const Json& LayersOf(const Json& model);
// Of the model's first input, or null if its config does not say.
Json InputShape(const Json& model);
std::string LayerName(const Json& layer);
Place PlaceOfLayer(const Json& model, const Place& model_place, size_t index);

}  // namespace onnx_resume::keras
