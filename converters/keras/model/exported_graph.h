// A Keras model's graph from tf2onnx or model.export, in place of one built from its config.
#pragma once

#include "converters/assemble/assembly.h"
#include "converters/keras/formats/checkpoint.h"

namespace onnx_resume::keras {

// `model` is the config, as far as there is one. The checkpoint must outlive the result.
std::unique_ptr<GraphRepairs> RepairsOfExportedGraph(const Checkpoint& checkpoint, const Json& model,
                                                     Assembly& assembly);

}  // namespace onnx_resume::keras
