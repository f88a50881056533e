// PyTorch's exporters rename a weight that they transpose or fold, but its node still says which module it is from.
#pragma once

#include <map>

#include "converters/graph/source_graph.h"

namespace onnx_resume {

// From each initializer whose name an exporter made up, to the name that it has in the state dict, such as
// "encoder.0.weight". That is empty where the graph does not show it.
std::map<std::string, std::string> OriginalNames(const SourceGraph& source);

}  // namespace onnx_resume
