// A graph of PyTorch's ATen operators, as `torch.export` captures it for training, and its translation to ONNX.
//
// It is JSON, in which {"value": NAME} refers to an input, a tensor of the state, a constant or a node's output.
//   inputs    Each has a `name`, a `dtype` and a `shape`. A text in a shape is an extent that varies.
//   state     From such a NAME to the `name` in the state dict, and whether the tensor `is_trained`. In the model's
//   order. nodes     Each has an `op` such as "aten.add_" or "python.floordiv", the `arguments` that are not at their
//   default,
//             and `outputs` like the inputs. The types "int", "float" and "bool" are Python's. It may have a `place`
//             in the source code, `has_gradients`, and `is_view` if it is known whether the outputs share the first
//             argument's memory.
//   outputs   By the name that each gets. Those called check/... have `messages`.
//   serving   Other `nodes` and `outputs`, if the model in eval mode differs in more than dropout and batch norm.
#pragma once

#include "base/json.h"
#include "onnx_ext/model.h"

namespace onnx_resume::torch {

struct AtenProgram {
  Json graph;
  std::map<std::string, Tensor> tensors = {};  // The state and the constants, by their NAME.
};

// The model has an output next/<name> for each tensor of the state that the graph changes.
Model Translate(const AtenProgram& program);

// A graph of fixed shapes and without `state`, as a function in ONNX's text syntax. It rounds as the graph does.
std::string TranslateToFormula(const AtenProgram& program);

// Those that have a translation. PyTorch can decompose most others into these.
Strings AtenOperators();

}  // namespace onnx_resume::torch
