// TensorFlow's tensor bundles: what tf.train.Checkpoint writes, and a SavedModel keeps in variables/.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "base/tensor.h"

namespace onnx_resume {

// An object of the checkpoint's object graph. Object 0 is the root.
struct TrackedObject {
  struct Slot {
    size_t variable;
    std::string name;
    size_t value;
  };

  std::vector<std::pair<std::string, size_t>> children;  // In the order in which they were assigned.
  std::vector<Slot> slots;
  // Of a variable.
  std::optional<Tensor> value;
  std::string full_name;
};

// `open` gives the file with a suffix after the bundle's prefix, such as ".index". A tensor's checksum is
// verified when it is read.
std::vector<TrackedObject> ReadBundle(const std::function<Bytes(const std::string& suffix)>& open);

// The JSON of the root model in a SavedModel's keras_metadata.pb.
std::string ReadKerasMetadata(const Bytes& bytes);

}  // namespace onnx_resume
