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

// Gives the file with a suffix after the bundle's prefix, such as ".index".
using OpenBundleFile = std::function<Bytes(const std::string& suffix)>;

// A tensor's checksum is verified when it is read.
std::vector<TrackedObject> ReadBundle(const OpenBundleFile& open);

// TensorFlow 1's Saver writes no object graph, and only its variables by name.
bool HasObjectGraph(const Bytes& index);
std::vector<NamedTensor> ReadVariables(const OpenBundleFile& open);

// Users give the prefix, one of its files, the text file that names the newest prefix, or the folder of that.
std::optional<std::filesystem::path> BundlePrefix(const std::filesystem::path& path);

DType DTypeFromTensorFlow(int tensorflow_type);

// The JSON of the root model in a SavedModel's keras_metadata.pb.
std::string ReadKerasMetadata(const Bytes& bytes);
// Before TensorFlow 2.5 that is in saved_model.pb. Empty if it has none.
std::string ReadOldKerasMetadata(const Bytes& saved_model);

}  // namespace onnx_resume
