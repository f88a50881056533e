#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "base/json.h"

namespace onnx_resume::keras {

// The Keras whose files `import` writes, and the names of what onnx_resume.keras registers with it.
inline constexpr const char* kWrittenVersion = "3.15.0";
inline constexpr const char* kOwnPackage = "onnx_resume>";
inline constexpr const char* kOldHardSigmoid = "onnx_resume>old_hard_sigmoid";

// Of an optimizer. tf.keras 2.11 and later can write both kLegacy and kKeras2.
enum class Generation : uint8_t { kStandalone, kLegacy, kKeras2, kKeras3 };

std::string_view NameOf(Generation generation);

// Which Keras wrote a model. Layers and losses changed in small ways from version to version.
struct Dialect {
  int major = 0;  // 0 if nothing says.
  int minor = 0;
  int patch = 0;
  bool inside_tensorflow = false;     // Before 2.4, tf.keras marked its version with "-tf".
  std::string backend;                // Empty if nothing says.
  std::optional<bool> compiled = {};  // By XLA, as JAX does by default and TensorFlow on a GPU.

  // "2.13.1", "2.2.4-tf".
  static Dialect FromVersion(std::string_view version);

  bool AtLeast(int wanted_major, int wanted_minor, int wanted_patch = 0) const;
  bool keras3() const { return major >= 3; }
  // Multi-backend Keras up to 2.3.
  bool standalone() const { return major != 0 && !AtLeast(2, 4) && !inside_tensorflow; }
  bool on_tensorflow() const { return backend.empty() || backend == "tensorflow"; }
};

// Replaces the wrappers in which Keras writes tuples, shapes and arrays by plain lists and numbers.
Json Untangle(const Json& json);

// Lower case without underscores, so that "MaxPooling2D" equals "max_pooling2d".
std::string Folded(std::string_view name);

// Whether a serialized object is Keras's own, and not a user's class of the same name.
bool IsBuiltIn(const Json& object);

}  // namespace onnx_resume::keras
