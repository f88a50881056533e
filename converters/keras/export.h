// From a Keras checkpoint to a Run and its Network.
#pragma once

#include "converters/export.h"
#include "converters/keras/formats/checkpoint.h"

namespace onnx_resume::keras {

Exported Export(Checkpoint checkpoint, const ExportOptions& options);

}  // namespace onnx_resume::keras
