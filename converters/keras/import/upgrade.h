// Configs of any Keras, in the form that Keras 3 reads from a .keras file. Failures are refusals.
#pragma once

#include "converters/keras/dialect.h"

namespace onnx_resume::keras {

// `model` is as the source wrote it.
Json Upgraded(const Json& model, const Dialect& source);
Json UpgradedLoss(const Json& loss);

}  // namespace onnx_resume::keras
