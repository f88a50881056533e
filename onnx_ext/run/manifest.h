// The manifest: JSON in the model's metadata that describes the Run. It never overrules the graph.
#pragma once

#include <functional>
#include <optional>

#include "base/json.h"
#include "onnx_ext/model.h"
#include "optimizers/run.h"

namespace onnx_resume {

inline constexpr const char* kManifestKey = "onnx_resume.manifest";
inline constexpr int kFormatVersion = 2;

// The Run without its tensors and counters.
Json RunToJson(const Run& run);

// Equal for runs whose rules and schedules differ in nothing but a constant rate. It is never stored.
std::string SettingsText(const Run& run);

void WriteManifest(const Run& run, Model& model);
// In the present format. Null for a foreign file.
Json ReadManifest(const Model& model);

// The Run of a manifest, with the tensors and counters of the model's initializers.
Run RunFromManifest(const Json& manifest, const Model& model);

// The Run's rules, with the type and shape of each tensor and without its source: all that an optimizer class of
// another framework must keep in its config.
Json OutlineOf(const Run& run);
// Each tensor is the one of its name in `state`, or else zeros that take no memory.
Run RunFromOutline(const Json& outline, const std::map<std::string, Tensor>& state = {});

// The graph says which checks there are, and the manifest what each means.
std::vector<Check> ChecksOf(const Model& model, const Json& manifest);

// Maps a float of the graph to the manifest's double that rounds to it, or else to itself.
std::function<double(float)> Widener(const Json& manifest);

}  // namespace onnx_resume
