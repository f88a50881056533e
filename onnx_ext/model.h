// A plain mirror of ONNX's messages. Its tensors are lazy, and it keeps protobuf's headers out of most files.
// Each `rest` holds the serialized fields that the mirror does not name, so a foreign file is written back whole.
#pragma once

#include <absl/functional/function_ref.h>

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "base/tensor.h"

namespace onnx_resume {

inline constexpr const char* kOwnProducer = "onnx-resume";
inline constexpr const char* kOwnDomain = "onnx_resume";
// The trainer's own kernels. No file has these nodes.
inline constexpr const char* kKernelDomain = "onnx_resume.kernels";
inline constexpr const char* kTrainingDomain = "ai.onnx.preview.training";
// The oldest opset that has every operator our gradients need, and the newest that our ONNX Runtime loads.
inline constexpr int64_t kBaseOpset = 17;
inline constexpr int64_t kNewestOpset = 25;

struct Graph;
using Strings = std::vector<std::string>;
using Subgraph = std::shared_ptr<const Graph>;

struct SerializedAttribute {
  std::string bytes;
};
using Attribute =
    std::variant<int64_t, float, std::string, Ints, std::vector<float>, Strings, Tensor, Subgraph, SerializedAttribute>;
using Attributes = std::map<std::string, Attribute>;

struct Node {
  std::string op;
  std::string domain = {};
  Strings inputs = {};
  Strings outputs = {};
  Attributes attributes = {};
  std::string name = {};
  std::string rest = {};

  template <typename T>
  T Get(const std::string& key, T fallback = {}) const {
    const auto found = attributes.find(key);
    const T* value = found == attributes.end() ? nullptr : std::get_if<T>(&found->second);
    return value ? *value : fallback;
  }
  int64_t Int(const std::string& key, int64_t fallback = 0) const { return Get(key, fallback); }
  bool Is(std::string_view other_domain, std::string_view other_op) const {
    return domain == other_domain && op == other_op;
  }
  // "Relu (making h1)", for messages.
  std::string Label() const;
};

// Our own operators, which give their first input and change only gradients.
inline bool IsGradientMarker(const Node& node) {
  return node.domain == kOwnDomain &&
         (node.op == "StopGradient" || node.op == "Cotangent" || node.op == "WithGradient");
}

struct TensorType {
  DType dtype = DType::kUnknown;
  std::optional<Shape> shape = {};  // Absent if even the rank is unknown.
};

struct ValueInfo {
  std::string name;
  TensorType type;
  Strings axis_names = {};  // Empty, or one for each axis.
  std::string rest = {};
};

struct Graph {
  std::string name;
  std::vector<ValueInfo> inputs = {};
  std::vector<ValueInfo> outputs = {};
  std::vector<ValueInfo> value_info = {};
  std::vector<NamedTensor> initializers = {};
  std::vector<Node> nodes = {};
  std::string rest = {};
};

struct Function {
  Node signature;
  std::vector<Node> nodes;
  std::map<std::string, int64_t> opsets;
  std::string rest = {};
};

struct Training {
  Graph algorithm;
  std::vector<std::pair<std::string, std::string>> update_binding = {};
  std::string rest = {};
};

struct Model {
  int64_t ir_version = 0;
  std::map<std::string, int64_t> opsets = {};
  Graph graph = {};
  std::vector<Training> training = {};
  std::vector<Function> functions = {};
  std::map<std::string, std::string> metadata = {};
  std::string producer = {};
  std::string rest = {};
};

// Also those of its subgraphs.
void ForEachNode(const Graph& graph, absl::FunctionRef<void(const Node&)> visit);

// A model of ours, with the oldest IR version that has the opset.
Model NewModel(int64_t opset);

// The initializers of the inference graph and of the training algorithms, by name.
std::map<std::string, Tensor*> InitializersOf(Model& model);
std::map<std::string, const Tensor*> InitializersOf(const Model& model);

// The inference graph followed by the algorithm: one training step as the specification defines it.
Model Concatenated(const Model& model, const Training& training);
// With the first entry of training_info, which in a run of ours is the only one.
Model Concatenated(const Model& model);

// The inputs of one of its graphs that no initializer gives a value.
std::vector<ValueInfo> DataInputs(const Model& model, const Graph& graph);

// The inputs that are also initializers. Each takes the initializer's value only if none is fed.
std::set<std::string> InputsWithDefaults(const Model& model);

}  // namespace onnx_resume
