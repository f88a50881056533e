// What a Keras checkpoint holds, whatever its format, before any of it is interpreted.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/tensor.h"
#include "converters/keras/dialect.h"

namespace onnx_resume {
struct Input;
}  // namespace onnx_resume

namespace onnx_resume::keras {

struct StoredVariable {
  std::string name;  // Keras's name for it, such as "dense/kernel:0". Empty in a zip.
  Tensor tensor;
  size_t object = 0;     // In a bundle, what its slots refer to.
  bool decays = true;    // Only a live optimizer can say otherwise.
  Json constraint = {};  // Of a live model that has no config.
};

// A layer, a model or any other object with variables.
struct StoredObject {
  std::string key;        // What its parent calls it.
  std::string name = {};  // The layer's own name, where the format has it.
  std::vector<StoredVariable> variables = {};
  std::vector<StoredObject> children = {};

  const StoredObject* Child(std::string_view child_key) const;
  bool HasVariables() const;
};

struct StoredOptimizer {
  std::string key = {};
  // In the order of optimizer.variables, which begins with the count.
  std::vector<StoredVariable> variables = {};
  // In a bundle, single numbers go by name, and legacy slots by their weight's object and their own name.
  std::map<std::string, Tensor> scalars = {};
  std::map<std::pair<size_t, std::string>, Tensor> linked_slots = {};
  // The file's own sign of the generation, where it has one.
  std::optional<Generation> generation = {};
  bool wraps_inner_optimizer = false;
};

struct Checkpoint {
  enum class Layout : uint8_t {
    kByLayer,  // HDF5: a list for each outermost layer, trainable weights first.
    kByClass,  // Zip: layers are keyed by class and number, and other sublayers by attribute, which loses their order.
    kByPosition,  // Bundle: everything is in the order of creation.
  };

  std::string format;
  std::string version = {};
  Dialect dialect = {};
  Json model_config = {};  // As it was written; see Untangle.
  Json loss = {};
  Json loss_weights = {};
  Json optimizer_config = {};
  Layout layout = Layout::kByLayer;
  StoredObject model = {};
  std::vector<StoredOptimizer> optimizers = {};

  const Input* traced = nullptr;  // The live state, if it holds a trace of the model and its loss.
  bool asks_origins = false;
  bool slots_are_linked = false;  // As in a bundle, and not one list.

  // From a training_config or a compile_config.
  void TakeTrainingConfig(const Json& config);
  void TakeVersion(const std::string& keras_version, const std::string& backend);
};

}  // namespace onnx_resume::keras
