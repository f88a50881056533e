#include "onnx_ext/graph/builder.h"

#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <algorithm>

#include "base/refusal.h"
#include "optimizers/program.h"

namespace onnx_resume {
namespace {

constexpr int64_t kLargestKnownConstant = 1024;

struct AttributeKey {
  std::string operator()(int64_t value) const { return absl::StrCat(value); }
  std::string operator()(float value) const { return absl::StrFormat("%a", value); }
  std::string operator()(const std::string& value) const { return absl::StrCat(value.size(), ":", value); }
  std::string operator()(const Subgraph& graph) const { return absl::StrFormat("%p", graph.get()); }
  std::string operator()(const SerializedAttribute& value) const { return (*this)(value.bytes); }
  std::string operator()(const Tensor& value) const {
    return absl::StrCat(NameOf(value.dtype()), ShapeText(value.shape()), value.Checksum());
  }
  template <typename T>
  std::string operator()(const std::vector<T>& values) const {
    return absl::StrJoin(values, ",", [this](std::string* text, const T& value) { *text += (*this)(value); });
  }
};

std::string OperationKey(const Node& node) {
  std::string key = absl::StrCat(node.domain, ".", node.op, "/", node.outputs.size());
  for (const auto& [name, value] : node.attributes)
    absl::StrAppend(&key, " ", name, "=", std::visit(AttributeKey{}, value));
  return key;
}

std::string Ids(const Values& values) {
  return absl::StrJoin(values, ",", [](std::string* text, Value value) { absl::StrAppend(text, value.id()); });
}

}  // namespace

bool IsRandom(const Node& node) {
  return node.op.starts_with("Random") || node.op == "Dropout" || node.op == "Bernoulli" || node.op == "Multinomial";
}

std::string GraphBuilder::UniqueName(const std::string& hint) {
  std::string name = hint;
  while (!names_.insert(name).second) name = absl::StrCat(hint, "_", ++name_counts_[hint]);
  return name;
}

void GraphBuilder::NameUnknownExtents(TensorType& type) {
  if (!type.shape) return;
  for (int64_t& extent : *type.shape) extent = extent == -1 ? --last_symbol_ : extent;
}

Value GraphBuilder::NewValue(std::string name, TensorType type, int depth, const Tensor* constant) {
  NameUnknownExtents(type);
  if (constant && constant->count() > kLargestKnownConstant) constant = nullptr;
  schemas_.Declare(name, type, constant);
  Record& record = values_.emplace_back(std::move(name), std::move(type), -1, depth);
  if (constant) record.constant = *constant;
  return {this, static_cast<int>(values_.size()) - 1};
}

Value GraphBuilder::Leaf(const ValueInfo& info, const Tensor* constant) {
  if (leaves_.contains(info.name)) Refuse(Invalid("two tensors are named '", info.name, "'. Rename one of them."));
  TensorType type = info.type;
  for (size_t axis = 0; type.shape && axis < info.axis_names.size(); ++axis) {
    if (info.axis_names[axis].empty() || (*type.shape)[axis] >= 0) continue;
    (*type.shape)[axis] = symbol_by_name_.try_emplace(info.axis_names[axis], --last_symbol_).first->second;
  }
  Reserve(info.name);
  return leaves_[info.name] = NewValue(info.name, type, 0, constant);
}

Value GraphBuilder::Hyperparameter(const std::string& name, double value) {
  if (leaves_.contains(name)) return leaves_[name];
  if (folds_hyperparameters_) return Constant(value, DType::kFloat32);
  return Leaf(hyperparameters_.emplace_back(name, Tensor::Scalar(DType::kFloat32, value)));
}

Value GraphBuilder::Lookup(const std::vector<double>& table, Value index) {
  return Add({"Gather"}, {Constant(Tensor::FromDoubles(DType::kFloat32, {std::ssize(table)}, table)), index})[0];
}

Value GraphBuilder::AddConstant(const Tensor& tensor, const std::string& key) {
  if (const auto found = node_by_key_.find(key); found != node_by_key_.end()) return nodes_[found->second].out[0];
  const Value value = NewValue(UniqueName("constant"), {tensor.dtype(), tensor.shape()}, 0, &tensor);
  node_by_key_[key] = values_.back().producer = static_cast<int>(nodes_.size());
  nodes_.push_back({{"Constant", "", {}, {NameOf(value)}, {{"value", tensor}}}, {}, {value}});
  return value;
}

Value GraphBuilder::Constant(const Tensor& tensor) {
  if (tensor.shape().empty() && IsFloat(tensor.dtype())) return Constant(tensor.Item(), tensor.dtype());
  return AddConstant(tensor, AttributeKey{}(tensor));
}

Value GraphBuilder::Constant(double value, DType dtype) {
  if (!IsFloat(dtype)) return Constant(Tensor::Scalar(dtype, value));
  const Value constant =
      AddConstant(Tensor::Scalar(dtype, value), absl::StrFormat("%s %a", onnx_resume::NameOf(dtype), value));
  values_[constant.id()].precise = value;
  return constant;
}

const Tensor* GraphBuilder::ConstantOf(Value value) const {
  const std::optional<Tensor>& constant = values_[value.id()].constant;
  return constant ? &*constant : nullptr;
}

Value GraphBuilder::Fold(const Node& node, const Values& inputs) {
  const std::optional<Op> op = node.domain.empty() ? OpNamed(node.op) : std::nullopt;
  if (!op || !std::ranges::all_of(inputs, [](Value input) { return static_cast<bool>(input); })) return {};
  if (op == Op::kIdentity && inputs.size() == 1) return inputs[0];
  if (op == Op::kCast && inputs.size() == 1) {
    const DType dtype = DTypeFromOnnx(node.Int("to"));
    if (dtype == inputs[0].dtype() && dtype != DType::kUnknown) return inputs[0];
    const std::optional<double> precise = values_[inputs[0].id()].precise;
    return precise && dtype == DType::kFloat64 ? Constant(*precise, dtype) : Value();
  }
  for (size_t i = 0; op == Op::kAnd && inputs.size() == 2 && i < 2; ++i) {
    if (const Tensor* known = ConstantOf(inputs[i]); known && known->shape().empty() && known->Item() != 0)
      return inputs[1 - i];
  }
  if (op == Op::kWhere && inputs.size() == 3) {
    const Tensor* condition = ConstantOf(inputs[0]);
    if (!condition || !condition->shape().empty()) return {};
    const bool holds = condition->Item() != 0;
    const auto& chosen = TypeOf(inputs[holds ? 1 : 2]).shape;
    const auto& other = TypeOf(inputs[holds ? 2 : 1]).shape;
    return chosen && other && (other->empty() || other == chosen) ? inputs[holds ? 1 : 2] : Value();
  }
  if (op > Op::kDiv || inputs.size() != 2 || inputs[0].dtype() != inputs[1].dtype()) return {};
  const std::optional<double> a = values_[inputs[0].id()].precise;
  const std::optional<double> b = values_[inputs[1].id()].precise;
  if (a && b) return Constant(EvaluateScalar(*op, DType::kFloat64, *a, *b), inputs[0].dtype());
  return op == Op::kMul && b == 1.0 ? inputs[0] : Value();
}

Values GraphBuilder::Add(Node node, const Values& inputs, std::vector<TensorType> types, const Values& also_reads) {
  if (node.outputs.empty()) node.outputs.resize(std::max<size_t>(types.size(), 1));
  if (const Value folded = Fold(node, inputs)) return {folded};
  const std::string key = IsRandom(node) ? "" : absl::StrCat(OperationKey(node), "(", Ids(inputs), ")");
  BuiltNode built{std::move(node), inputs};
  built.inputs.resize(inputs.size());
  built.in.insert(built.in.end(), also_reads.begin(), also_reads.end());
  return Insert(std::move(built), std::move(types), key);
}

// The first node.inputs.size() of node.in are explicit. An empty key keeps the node apart from equal ones.
Values GraphBuilder::Insert(BuiltNode node, std::vector<TensorType> types, const std::string& key) {
  if (const auto found = node_by_key_.find(key); found != node_by_key_.end()) {
    const Values& equal = nodes_[found->second].out;
    return {equal.begin(), equal.begin() + std::ssize(node.outputs)};
  }
  for (size_t i = 0; i < node.in.size(); ++i) {
    if (i < node.inputs.size()) node.inputs[i] = node.in[i] ? NameOf(node.in[i]) : "";
    if (node.in[i]) node.depth = std::max(node.depth, values_[node.in[i].id()].depth);
  }
  for (std::string& output : node.outputs) output = UniqueName(output.empty() ? prefix_ + node.op : output);
  if (types.empty()) types = schemas_.Infer(node);
  node.out.clear();
  for (size_t i = 0; i < node.outputs.size(); ++i) {
    node.out.push_back(NewValue(node.outputs[i], types.at(i), node.depth));
    values_.back().producer = static_cast<int>(nodes_.size());
  }
  if (!key.empty()) node_by_key_[key] = static_cast<int>(nodes_.size());
  return nodes_.emplace_back(std::move(node)).out;
}

Value GraphBuilder::Distinct(Value value, const std::string& reserved) {
  if (leaves_.contains(reserved)) Refuse(Invalid("two tensors are named '", reserved, "'. Rename one of them."));
  names_.erase(reserved);
  return Insert({{"Identity", "", {""}, {reserved}}, {value}, {}, {}, depth_}, {TypeOf(value)}, "")[0];
}

Values GraphBuilder::Scan(const Values& states, const Values& sequences,
                          const std::function<Values(const Values&)>& body, bool reverse) {
  ScanBody scan{.inputs = {}, .outputs = {}, .nodes = {}, .state_count = states.size(), .reverse = reverse};
  const int depth = ++depth_;
  for (const Value state : states) scan.inputs.push_back(NewValue(UniqueName(prefix_ + "state"), TypeOf(state), depth));
  for (const Value sequence : sequences) {
    const Shape shape = sequence.shape();
    if (shape.empty()) Refuse(Invalid("Scan cannot run along a scalar"));
    scan.inputs.push_back(
        NewValue(UniqueName(prefix_ + "item"), {sequence.dtype(), Shape(shape.begin() + 1, shape.end())}, depth));
  }
  for (const Value output : body(scan.inputs)) scan.outputs.push_back(Distinct(output));
  --depth_;

  BuiltNode node{{"Scan", "", Strings(scan.inputs.size()), Strings(scan.outputs.size())}, states};
  node.in.insert(node.in.end(), sequences.begin(), sequences.end());
  absl::flat_hash_set<int> captured;
  for (const int index : Ancestors(scan.outputs, node.in)) {
    if (nodes_[index].depth < depth) continue;
    scan.nodes.push_back(index);
    for (const Value input : nodes_[index].in) {
      if (input && values_[input.id()].depth < depth && captured.insert(input.id()).second) node.in.push_back(input);
    }
  }
  std::vector<TensorType> types;
  for (size_t i = 0; i < scan.outputs.size(); ++i) {
    TensorType& type = types.emplace_back(TypeOf(i < states.size() ? states[i] : scan.outputs[i]));
    if (i >= states.size() && type.shape) type.shape->insert(type.shape->begin(), sequences.at(0).shape()[0]);
  }
  const std::string key = absl::StrCat("Scan", reverse, states.size(), "(", Ids(node.in), ")",
                                       Fingerprint(scan.inputs, scan.nodes, scan.outputs));
  node.body = std::move(scan);
  return Insert(std::move(node), std::move(types), key);
}

Value GraphBuilder::History(const BuiltNode& scan, Value inner) {
  const int index = ProducerOf(scan.out[0]);
  BuiltNode& node = nodes_[index];
  ScanBody& body = node.body.value();  // NOLINT(bugprone-unchecked-optional-access)
  for (size_t i = body.state_count; i < body.outputs.size(); ++i) {
    if (nodes_[ProducerOf(body.outputs[i])].in[0].Is(inner)) return node.out[i];
  }
  body.nodes.push_back(ProducerOf(body.outputs.emplace_back(Distinct(inner))));
  TensorType type = TypeOf(inner);
  if (type.shape) type.shape->insert(type.shape->begin(), node.in.at(body.state_count).shape()[0]);
  node.out.push_back(NewValue(node.outputs.emplace_back(UniqueName(prefix_ + "history")), type, node.depth));
  values_.back().producer = index;
  return node.out.back();
}

void GraphBuilder::Replay(const std::vector<int>& nodes, absl::flat_hash_map<int, Value>& replaced) {
  const auto current = [&](Value value) {
    return value && replaced.contains(value.id()) ? replaced[value.id()] : value;
  };
  for (const int index : nodes) {
    const BuiltNode& old = nodes_[index];
    if (std::ranges::all_of(old.in, [&](Value input) { return current(input).Is(input); })) continue;
    if (!old.body && old.in.size() > old.inputs.size())
      Refuse(Unsupported("there is no gradient rule for ", old.Label()));
    Values inputs(old.inputs.size());
    std::transform(old.in.begin(), old.in.begin() + std::ssize(inputs), inputs.begin(), current);
    Values outputs;
    if (const auto& body = old.body) {
      const auto split = inputs.begin() + static_cast<int64_t>(body->state_count);
      outputs = Scan(
          {inputs.begin(), split}, {split, inputs.end()},
          [&](const Values& items) {
            for (size_t i = 0; i < items.size(); ++i) replaced[body->inputs[i].id()] = items[i];
            Replay(body->nodes, replaced);
            Values results(body->outputs.size());
            std::ranges::transform(body->outputs, results.begin(), current);
            return results;
          },
          body->reverse);
    } else {
      std::vector<TensorType> types;
      if (!old.domain.empty()) types.assign(old.out.size(), TypeOf(inputs.at(0)));
      outputs = Add({old.op, old.domain, {}, Strings(old.outputs.size()), old.attributes}, inputs, types);
    }
    for (size_t i = 0; i < outputs.size(); ++i) replaced[old.out[i].id()] = outputs[i];
  }
}

Values GraphBuilder::ReplayBody(const ScanBody& body, const Values& inputs) {
  absl::flat_hash_map<int, Value> replaced;
  for (size_t i = 0; i < body.inputs.size(); ++i) replaced[body.inputs[i].id()] = inputs[i];
  // An output that only copies an outer value reads nothing that is replaced.
  for (const Value output : body.outputs) replaced[output.id()] = nodes_[ProducerOf(output)].in[0];
  Replay(body.nodes, replaced);
  Values outputs;
  for (const Value output : body.outputs) outputs.push_back(replaced[output.id()]);
  return outputs;
}

void GraphBuilder::SetType(Value value, TensorType type) {
  NameUnknownExtents(type);
  Record& record = values_[value.id()];
  record.type = std::move(type);
  schemas_.Declare(record.name, record.type);
}

void GraphBuilder::SetShortcut(Value value, Value faster) {
  if (!Fastest(faster).Is(value)) shortcuts_.try_emplace(value.id(), faster);
}

Value GraphBuilder::Fastest(Value value) const {
  while (value && shortcuts_.contains(value.id())) value = shortcuts_.at(value.id());
  return value;
}

Shape GraphBuilder::ShapeOf(Value value) const {
  const std::optional<Shape>& shape = TypeOf(value).shape;
  if (!shape)
    Refuse(Unsupported("the rank of '", NameOf(value), "' is unknown. Give it a shape in the model's value_info."));
  return *shape;
}

ValueInfo GraphBuilder::InfoOf(Value value) const {
  ValueInfo info{NameOf(value), TypeOf(value)};
  for (const int64_t extent : info.type.shape.value_or(Shape{})) {
    const auto named = std::ranges::find_if(symbol_by_name_, [&](const auto& entry) { return entry.second == extent; });
    info.axis_names.push_back(named == symbol_by_name_.end() ? "" : named->first);
  }
  return info;
}

Value GraphBuilder::Apply(Op op, std::span<const Value> inputs, const OpOptions& options) {
  Node node{std::string(onnx_resume::NameOf(op))};
  Values arguments(inputs.begin(), inputs.end());
  if (op == Op::kCast) node.attributes["to"] = static_cast<int64_t>(options.dtype);
  if (op == Op::kTranspose) node.attributes["perm"] = options.ints;
  if (op == Op::kReduceSum) node.attributes["keepdims"] = int64_t{options.keep_axes};
  if (op == Op::kReduceSum || op == Op::kReshape || op == Op::kExpand) arguments.push_back(Constant(options.ints));
  return Add(std::move(node), arguments)[0];
}

std::vector<int> GraphBuilder::Ancestors(const Values& roots, const Values& cuts, bool values_only) const {
  absl::flat_hash_set<int> seen_values;
  for (const Value cut : cuts) seen_values.insert(cut.id());
  absl::flat_hash_set<int> found;
  for (Values pending = roots; !pending.empty();) {
    const Value value = pending.back();
    pending.pop_back();
    if (!value || !seen_values.insert(value.id()).second) continue;
    const int producer = ProducerOf(value);
    if (producer < 0 || !found.insert(producer).second) continue;
    const Values& read = nodes_[producer].in;
    pending.insert(pending.end(), read.begin(),
                   values_only && IsGradientMarker(nodes_[producer]) ? read.begin() + 1 : read.end());
  }
  std::vector<int> ordered(found.begin(), found.end());
  std::ranges::sort(ordered);
  return ordered;
}

Values GraphBuilder::LeavesOf(const Values& roots, const Values& cuts) const {
  absl::flat_hash_set<int> cut_ids;
  for (const Value cut : cuts) cut_ids.insert(cut.id());
  Values read = roots;
  for (const int index : Ancestors(roots, cuts))
    read.insert(read.end(), nodes_[index].in.begin(), nodes_[index].in.end());
  std::erase_if(read, [&](Value value) { return !value || (ProducerOf(value) >= 0 && !cut_ids.contains(value.id())); });
  std::ranges::sort(read, {}, &Value::id);
  read.erase(std::ranges::unique(read, {}, &Value::id).begin(), read.end());
  return read;
}

std::vector<Node> GraphBuilder::Export(const std::vector<int>& nodes, bool standard_only) const {
  std::vector<Node> exported;
  for (const int index : nodes) {
    Node& node = exported.emplace_back(static_cast<const Node&>(nodes_[index]));
    if (standard_only && IsGradientMarker(node)) node = {"Identity", "", {node.inputs[0]}, node.outputs};
    const std::optional<ScanBody>& body = nodes_[index].body;
    if (!body) continue;
    std::vector<int> inner;
    std::ranges::set_intersection(body->nodes, Ancestors(body->outputs, nodes_[index].in, standard_only),
                                  std::back_inserter(inner));
    Graph graph{.name = node.outputs[0] + "_body", .nodes = Export(inner, standard_only)};
    for (const Value input : body->inputs) graph.inputs.push_back(InfoOf(input));
    for (const Value output : body->outputs) graph.outputs.push_back(InfoOf(output));
    const size_t sequences = body->inputs.size() - body->state_count;
    const size_t stacked = body->outputs.size() - body->state_count;
    node.attributes = {{"body", std::make_shared<const Graph>(std::move(graph))},
                       {"num_scan_inputs", static_cast<int64_t>(sequences)}};
    if (body->reverse) node.attributes["scan_input_directions"] = Ints(sequences, 1);
    if (body->reverse && stacked > 0) node.attributes["scan_output_directions"] = Ints(stacked, 1);
  }
  return exported;
}

std::string GraphBuilder::Fingerprint(const Values& inputs, const std::vector<int>& nodes,
                                      const Values& outputs) const {
  absl::flat_hash_map<int, size_t> local;
  std::string text;
  const auto define = [&](const Values& values) {
    for (const Value value : values) local.emplace(value.id(), local.size());
  };
  const auto mention = [&](const Values& values) {
    for (const Value value : values) {
      absl::StrAppend(
          &text, local.contains(value.id()) ? absl::StrCat(" #", local[value.id()]) : absl::StrCat(" ", value.id()));
    }
  };
  define(inputs);
  for (const int index : nodes) {
    const BuiltNode& node = nodes_[index];
    absl::StrAppend(&text, ";", OperationKey(node), node.body || IsRandom(node) ? absl::StrCat("@", index) : "");
    mention(node.in);
    define(node.out);
  }
  mention(outputs);
  return text;
}

}  // namespace onnx_resume
