// Configs of any Keras, in the form that Keras 3 reads from a .keras file.
#pragma once

#include "converters/keras/dialect.h"
#include "optimizers/run.h"

namespace onnx_resume::keras {

// `model` is as the source wrote it.
Json Upgraded(const Json& model, const Dialect& source);
Json UpgradedLoss(const Json& loss);

// {"loss": ..., "loss_weights": ...} for compile(). Null if Keras has nothing like the run's loss.
Json ObjectiveFor(const Run& run);

}  // namespace onnx_resume::keras
