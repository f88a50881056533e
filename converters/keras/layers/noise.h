#pragma once

#include "converters/keras/layers/layer_call.h"

namespace onnx_resume::keras {

// The network's stream. Asking for it notes in the run that the source's random state is lost.
Noise& NoiseOf(LayerCall& call);

// A probability below 1, from the layer's config.
double DropRate(LayerCall& call, const char* key);

// What to multiply by in training, with the shape `dims`. Absent at inference or at a rate of 0.
Value DropoutFactor(LayerCall& call, const Dims& dims, double rate);

}  // namespace onnx_resume::keras
