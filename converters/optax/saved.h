// Parameters and their Optax state in a checkpoint: Flax's msgpack, or a tree that Python has restored with Orbax.
#pragma once

#include "converters/assemble/assembly.h"

namespace onnx_resume::optax {

// A file, or a folder with one .msgpack file for each part.
bool IsMsgpack(const Input& input);
Reader OpenMsgpack(const Input& input, const ExportOptions& options);

// It only says how to go on.
bool IsOrbaxFolder(const Input& input);
Reader OpenOrbaxFolder(const Input& input, const ExportOptions& options);

// `restored` lists each leaf's path, with its tensor or null.
inline bool IsRestored(const Input& input) { return input.state.contains("restored"); }
Reader OpenRestored(const Input& input, const ExportOptions& options);

}  // namespace onnx_resume::optax
