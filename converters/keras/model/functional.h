// The wiring of functional models, in the notations of Keras 2 and Keras 3.
#pragma once

#include "converters/keras/model/tracer.h"

namespace onnx_resume::keras {

// The items of a list, or of a dict by sorted key, which is how Keras flattens them.
std::vector<std::pair<std::string, const Json*>> InKerasOrder(const Json& nested);

// An input or output of a functional model.
struct Endpoint {
  std::string key;  // Its key, if the model takes or returns a dict.
  size_t layer;     // An index into LayersOf(model).
  int64_t call;
  size_t output;
};

// `side` is "input_layers" or "output_layers".
std::vector<Endpoint> Endpoints(const Json& model, const char* side);

Flows CallFunctional(Tracer& tracer, const Json& model, const Place& place, const Flows& inputs, bool training);

// [layer, call, output], to which Keras 2 may add the call's keyword arguments.
bool IsReference(const Json& json);
size_t IndexOfLayer(const Json& model, const Json& name);

// The number of a layer's first call. Some versions number the calls of a nested model from 1, and Keras 3 does so
// only in output_layers. Every call is referred to from somewhere, which shows the numbering.
int64_t FirstCall(const Json& model, size_t layer, const Dialect& dialect, bool as_output);

}  // namespace onnx_resume::keras
