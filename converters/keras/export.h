// Keras's checkpoints and live models as sources.
#pragma once

#include "converters/assemble/assembly.h"
#include "converters/keras/formats/checkpoint.h"

namespace onnx_resume::keras {

Reader ReaderOf(Checkpoint checkpoint);

template <Checkpoint (*kRead)(const Input&)>
Reader Open(const Input& input, const ExportOptions& /*options*/) {
  return ReaderOf(kRead(input));
}

}  // namespace onnx_resume::keras
