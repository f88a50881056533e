// What a run remembers of having been trained since its export.
#pragma once

#include "onnx_ext/model.h"

namespace onnx_resume {

// `train` keeps its place in the data there.
inline constexpr const char* kPositionKey = "onnx_resume.data_position";

void MarkAsTrained(Model& model, bool with_dropout);
bool WasTrained(const std::map<std::string, std::string>& metadata);
// False if dropout was switched off when it was last trained.
bool TrainsWithDropout(const Model& model);

}  // namespace onnx_resume
