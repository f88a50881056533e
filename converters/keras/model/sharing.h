// Many versions of Keras do not mark a layer that nested models share.
#pragma once

#include "converters/keras/weights.h"

namespace onnx_resume::keras {

// The stored weights show it: they are missing or repeated for exactly the layers whose classes and names are
// repeated. If so, this marks those layers in `model`, which may be as it was written, updates `specs` and returns
// true.
bool FindUnmarkedSharing(std::vector<WeightBlock> blocks, const Dialect& dialect, Json& model,
                         std::vector<WeightSpec>& specs);

}  // namespace onnx_resume::keras
