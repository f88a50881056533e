#pragma once

#include <absl/container/flat_hash_map.h>
#include <absl/container/flat_hash_set.h>

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "onnx_ext/model.h"
#include "onnx_ext/proto/schemas.h"
#include "optimizers/algebra.h"

namespace onnx_resume {

using Values = std::vector<Value>;

// The body of a Scan. Its inputs are the states and then one item of each sequence; its outputs likewise.
struct ScanBody {
  Values inputs;
  Values outputs;
  std::vector<int> nodes;
  size_t state_count = 0;
  bool reverse = false;
};

struct BuiltNode : Node {
  // One for each of `inputs`, and after those the outer values that a subgraph reads.
  Values in = {};
  Values out = {};
  std::optional<ScanBody> body = {};
  int depth = 0;  // The number of Scan bodies around it.
};

bool IsRandom(const Node& node);

// The algebra that makes ONNX nodes, each with its inferred type.
//
// Asking twice for the same node gives the same value. So a model that is built once for inference and once for
// training shares every node up to the first that differs. Nodes that nothing needs are never written.
class GraphBuilder final : public Algebra {
 public:
  explicit GraphBuilder(int64_t opset = kBaseOpset) : opset_(opset), schemas_(opset) {}

  int64_t opset() const { return opset_; }
  Schemas& schemas() { return schemas_; }

  // A graph input or an initializer. It keeps its name, which must be free.
  Value Leaf(const ValueInfo& info, const Tensor* constant = nullptr);
  Value Leaf(const NamedTensor& tensor) { return Leaf({tensor.name, {tensor.tensor.dtype(), tensor.tensor.shape()}}); }
  Value Constant(const Tensor& tensor);
  Value Constant(const Ints& list) { return Constant(Tensor::FromInts({std::ssize(list)}, list)); }

  // `node.inputs` is ignored, and `node.outputs` only suggests names. Without `types` they are inferred.
  // `also_reads` are values that the node names in its attributes.
  Values Add(Node node, const Values& inputs, std::vector<TensorType> types = {}, const Values& also_reads = {});
  // A copy that is merged with no other. It has exactly the name `reserved`, if one is given.
  Value Distinct(Value value, const std::string& reserved = {});
  // Runs `body` along the first axis of the sequences. Returns the last states, then the stacked other outputs.
  // Whatever does not depend on the body's inputs is computed once, outside.
  Values Scan(const Values& states, const Values& sequences, const std::function<Values(const Values&)>& body,
              bool reverse = false);
  // What `inner`, a value of the body of `scan`, was at each step. The Scan gets one more output for it if need be.
  Value History(const BuiltNode& scan, Value inner);
  // Builds the nodes again, with some values replaced. Adds their outputs to `replaced`, which is keyed by id.
  void Replay(const std::vector<int>& nodes, absl::flat_hash_map<int, Value>& replaced);
  Values ReplayBody(const ScanBody& body, const Values& inputs);

  // Keeps a name free for Leaf or Distinct.
  void Reserve(const std::string& name) { names_.insert(name); }
  std::string UniqueName(const std::string& hint);
  // Later nodes are named after it.
  void SetPrefix(std::string prefix) { prefix_ = std::move(prefix); }
  // From here on, a hyperparameter that is not a leaf already is a constant.
  void FoldHyperparameters() { folds_hyperparameters_ = true; }
  // An extent that no axis has yet.
  int64_t NewSymbol() { return --last_symbol_; }
  // For a type that is known by reasoning but not by inference.
  void SetType(Value value, TensorType type);

  // Says that `faster` equals `value`, and is made with the trainer's own kernels.
  void SetShortcut(Value value, Value faster);
  // The end of its shortcuts, or else itself.
  Value Fastest(Value value) const;

  const std::string& NameOf(Value value) const { return values_[value.id()].name; }
  const TensorType& TypeOf(Value value) const { return values_[value.id()].type; }
  ValueInfo InfoOf(Value value) const;
  const Tensor* ConstantOf(Value value) const;
  // -1 for a leaf.
  int ProducerOf(Value value) const { return values_[value.id()].producer; }
  const BuiltNode& node(int index) const { return nodes_[index]; }
  int node_count() const { return static_cast<int>(nodes_.size()); }
  const std::vector<NamedTensor>& hyperparameters() const { return hyperparameters_; }

  // The nodes that `roots` need, in order, not looking behind `cuts`. With `values_only`, not those that only a later
  // differentiation would need.
  std::vector<int> Ancestors(const Values& roots, const Values& cuts = {}, bool values_only = false) const;
  // The leaves and cuts that those nodes, or the roots themselves, read.
  Values LeavesOf(const Values& roots, const Values& cuts = {}) const;
  // With `standard_only`, a gradient marker is written as the Identity that it computes.
  std::vector<Node> Export(const std::vector<int>& nodes, bool standard_only = false) const;
  // Equal for two lists that compute the same from the same outer values.
  std::string Fingerprint(const Values& inputs, const std::vector<int>& nodes, const Values& outputs) const;

  // Scalar arithmetic on constants is done at once in double precision, as a framework's Python code does it.
  Value Constant(double value, DType dtype) override;
  Value Hyperparameter(const std::string& name, double value) override;
  Value Apply(Op op, std::span<const Value> inputs, const OpOptions& options) override;
  Value Lookup(const std::vector<double>& table, Value index) override;
  DType DTypeOf(Value value) const override { return TypeOf(value).dtype; }
  Shape ShapeOf(Value value) const override;

 private:
  struct Record {
    std::string name;
    TensorType type;
    int producer = -1;
    int depth = 0;
    std::optional<Tensor> constant = {};
    std::optional<double> precise = {};
  };

  void NameUnknownExtents(TensorType& type);
  Value NewValue(std::string name, TensorType type, int depth, const Tensor* constant = nullptr);
  Values Insert(BuiltNode node, std::vector<TensorType> types, const std::string& key);
  Value Fold(const Node& node, const Values& inputs);
  Value AddConstant(const Tensor& tensor, const std::string& key);

  int64_t opset_;
  Schemas schemas_;
  std::deque<Record> values_;
  std::deque<BuiltNode> nodes_;
  absl::flat_hash_map<std::string, int> node_by_key_;
  absl::flat_hash_set<std::string> names_;
  absl::flat_hash_map<std::string, int> name_counts_;
  absl::flat_hash_map<std::string, Value> leaves_;
  absl::flat_hash_map<int, Value> shortcuts_;
  std::map<std::string, int64_t> symbol_by_name_;
  std::vector<NamedTensor> hyperparameters_;
  std::string prefix_;
  int64_t last_symbol_ = -1;
  int depth_ = 0;
  bool folds_hyperparameters_ = false;
};

inline GraphBuilder& BuilderOf(Value value) { return static_cast<GraphBuilder&>(value.algebra()); }

}  // namespace onnx_resume
