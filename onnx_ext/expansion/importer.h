#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>

#include "onnx_ext/expansion/sequences.h"
#include "onnx_ext/expansion/shape_tracker.h"
#include "onnx_ext/graph/builder.h"

namespace onnx_resume {

// Rebuilds the nodes of a normalized graph in a builder, with Gradient and the standard optimizers spelled out in
// default-domain operators.
class Importer {
 public:
  // `widen` gives the precise value of a float attribute. Without `dropout`, Dropout nodes pass their input on.
  Importer(GraphBuilder& builder, const Graph& graph, std::function<double(float)> widen, bool dropout);

  // Lets the caller build some nodes in its own way. It returns the outputs, or nothing to leave the node as it is.
  using Interceptor = std::function<Values(const Node&, const Values& inputs)>;
  void Intercept(Interceptor interceptor) { interceptor_ = std::move(interceptor); }

  // Whatever reads an output of a Gradient node reads `change` of it.
  void ChangeGradients(std::function<Value(Value)> change) { change_gradient_ = std::move(change); }

  // By default, an operator is expanded only if it has no gradient rule and needs one.
  void ExpandAllBut(std::set<std::string> operators) { kept_ = std::move(operators); }

  // A Scan is written out turn by turn, if it is known to have at most that many.
  void UnrollUpTo(int64_t turns) { most_unrolled_ = turns; }

  // Every input and initializer must be defined before Run.
  void Define(const std::string& name, Value value) { scope_[name] = value; }
  void Run();

  Value Find(const std::string& name) const { return Find(scope_, name); }
  // Whether a Gradient node varies the named value, so that it must not be treated as a constant.
  bool IsVariable(const std::string& name) const { return variables_.contains(name); }

  const Values& gradients() const { return gradients_; }
  // Of the first Gradient node and the first standard optimizer, if there are any.
  Value objective() const { return objective_; }
  Value rate() const { return rate_; }
  // Within a Scan that draws random numbers, an int64 that differs for each item. Otherwise absent.
  Value item_number() const { return item_number_; }

 private:
  using Scope = absl::flat_hash_map<std::string, Value>;

  static Value Find(const Scope& scope, const std::string& name);
  void ImportAll(const std::vector<Node>& nodes, Scope& scope);
  Values Import(const Node& node, const Values& inputs, Scope& scope);
  Values ImportGradient(const Node& node, const Values& inputs, const Scope& scope);
  Values ImportScan(const Node& node, const Values& inputs, const Scope& scope);
  Values ImportUnrolled(const Node& scan, Values states, const Values& sequences, int64_t turns, Scope scope);
  Values ImportControlFlow(const Node& node, const Values& inputs, const Scope& scope);
  // The same value, or the node's outer values, which pass no gradient on unless `is_open`: not even a NaN from a
  // branch that is computed and not taken.
  Value Gated(Value value, Value is_open);
  Scope Gated(const Node& node, const Scope& scope, Value is_open);
  // These two give nothing if the node cannot be rewritten.
  Values ImportBothBranches(const Node& node, Value condition, const Scope& scope);
  Values ImportLoopAsScan(const Node& node, const Values& inputs, const Scope& scope);
  Values ImportAsItIs(Node node, const Values& inputs, const Scope& scope);
  bool IsDifferentiated(Value value) const { return value && differentiated_.contains(value.id()); }
  Values ImportBody(const Graph& body, Scope& scope);
  Values ImportPlain(const Node& node, const Values& inputs);
  Values ImportFunction(const Function& function, const Node& node, const Values& inputs);
  void ApplyDeclaredShape(const std::string& name, Value value);

  GraphBuilder& builder_;
  const Graph& graph_;
  std::function<double(float)> widen_;
  bool dropout_;
  Interceptor interceptor_;
  std::function<Value(Value)> change_gradient_;
  std::optional<std::set<std::string>> kept_;
  int64_t most_unrolled_ = 0;
  ShapeTracker shapes_;
  Sequences sequences_;
  Scope scope_;
  std::set<std::string> variables_;
  std::set<std::string> held_;  // The other names in zs.
  std::map<std::string, const ValueInfo*> declared_;
  absl::flat_hash_set<int> differentiated_;  // Values that depend on some xs.
  Values gradients_;
  Value objective_;
  Value rate_;
  Value item_number_;
};

}  // namespace onnx_resume
