// A TensorFlow 1 graph with its inputs resolved, and with each If written as the Switch and Merge of older versions.
#pragma once

#include "converters/containers/meta_graph.h"

namespace onnx_resume::tf1 {

// One output of a node.
struct Port {
  int node = -1;
  int output = 0;

  auto operator<=>(const Port&) const = default;
};

struct TfNode : Node {
  std::vector<Port> in = {};
  std::vector<int> after = {};  // Its control inputs.

  // Refuses one that the node lacks.
  Port Input(size_t index) const;
  bool IsAny(std::initializer_list<std::string_view> ops) const;
  bool IsVariable() const { return IsAny({"Variable", "VariableV2", "VarHandleOp"}); }
  bool IsPlaceholder() const { return IsAny({"Placeholder", "PlaceholderV2", "PlaceholderWithDefault"}); }
  // Whether it changes the variable that is its first input.
  bool Writes() const;
  DType TypeIn(const std::string& key) const { return DTypeFromOnnx(Int(key)); }
};

class TfGraph {
 public:
  explicit TfGraph(MetaGraph meta);

  const TfNode& operator[](int node) const { return nodes_[node]; }
  const TfNode& operator[](Port port) const { return nodes_[port.node]; }
  int size() const { return static_cast<int>(nodes_.size()); }
  const std::string& version() const { return version_; }
  std::vector<int> Collection(const std::string& name) const;
  std::optional<int> Find(const std::string& name) const;

  // The roots and what they need, each after its inputs. A value needs only those control inputs that choose a branch.
  enum class Edges : uint8_t { kOfValues, kAll };
  std::vector<int> Ancestors(const std::vector<int>& roots, Edges edges = Edges::kOfValues) const;
  bool ChoosesBranch(int node) const;

  // Behind any Identity.
  Port Through(Port port) const;
  // The variable that it is, or reads.
  std::optional<int> VariableOf(Port port) const;

 private:
  Port PortOf(std::string_view name) const;

  std::vector<TfNode> nodes_;
  std::map<std::string, int, std::less<>> index_of_;
  std::map<std::string, Strings> collections_;
  std::string version_;
};

}  // namespace onnx_resume::tf1
