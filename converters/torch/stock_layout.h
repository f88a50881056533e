// A Run's optimizers and schedulers as PyTorch's own classes would hold them now. See Source::layout.
#pragma once

#include "base/json.h"
#include "optimizers/run.h"

namespace onnx_resume::torch {

// The source's layout, or one for a run from elsewhere, whose slots it then converts. Refuses if none is exact.
Json StockLayout(Run& run);

// The optimizers of the source's layout. Empty if there is none, or the run was edited.
Json KeptOptimizers(const Run& run);

// Whether a ReduceLROnPlateau is among these states of schedulers.
bool HasPlateau(const Json& schedulers);
// The state of the run's ReduceLROnPlateau, or null.
Json PlateauState(const Run& run);
// Replaces it; null takes that scheduler away.
void KeepPlateau(const Json& state, Run& run);

// When the run has been given another schedule.
void ForgetSchedulers(Run& run);

}  // namespace onnx_resume::torch
