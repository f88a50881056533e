#include "converters/tensorflow/graph.h"

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>

#include <algorithm>

#include "base/limits.h"

namespace onnx_resume::tf1 {
namespace {

constexpr int kLongestChain = 1000;
constexpr size_t kLongestName = 4096;

// In a function, an input is an argument's name, or "node:output:index". Few operators have several kinds of output.
std::string InlinedInput(const std::string& input, const std::string& scope,
                         const std::map<std::string, std::string>& arguments) {
  static const std::map<std::string, int> later_outputs = {
      {"batch_mean", 1},      {"batch_variance", 2},  {"backprop", 1},    {"reserve_space_1", 3},
      {"reserve_space_2", 4}, {"reserve_space_3", 5}, {"output_true", 1}, {"idx", 1}};
  if (arguments.contains(input)) return arguments.at(input);
  if (input.starts_with('^'))
    return "^" + (arguments.contains(input.substr(1)) ? scope + "pivot" : scope + input.substr(1));
  const Strings parts = absl::StrSplit(input, ':');
  if (parts.size() != 3) return scope + input;
  return absl::StrCat(scope, parts[0], ":",
                      later_outputs.contains(parts[1]) ? absl::StrCat(later_outputs.at(parts[1])) : parts[2]);
}

// Adds the nodes of both branches, and makes the If a list of their merged results.
void InlineIf(size_t index, MetaGraph& meta) {
  const Node call = meta.nodes[index];
  Strings operands;
  std::ranges::copy_if(call.inputs, std::back_inserter(operands),
                       [](const auto& each) { return !each.starts_with('^'); });
  const auto body_of = [&](const char* key) { return meta.functions.find(call.Get<std::string>(key)); };
  const std::array bodies = {body_of("else_branch"), body_of("then_branch")};
  for (const auto& body : bodies) {
    if (body == meta.functions.end() || body->second.inputs.size() + 1 != operands.size() ||
        body->second.results.size() != bodies[0]->second.results.size() || call.name.size() > kLongestName)
      Refuse(Corrupt("the graph lacks a branch of ", call.name.substr(0, 200), "."));
  }
  for (size_t i = 0; i < operands.size(); ++i)
    meta.nodes.push_back(
        {.op = "Switch", .inputs = {operands[i], operands[0]}, .name = absl::StrCat(call.name, "/switch_", i)});
  std::vector<Node> merges(bodies[0]->second.results.size(), {.op = "Merge"});
  Strings effects;
  for (size_t side = 0; side < 2; ++side) {
    const MetaGraph::Body& body = bodies.at(side)->second;
    const std::string scope = absl::StrCat(call.name, side == 0 ? "/else/" : "/then/");
    const auto switched = [&](size_t operand) { return absl::StrCat(call.name, "/switch_", operand, ":", side); };
    std::map<std::string, std::string> arguments;
    for (size_t i = 0; i < body.inputs.size(); ++i) arguments[body.inputs[i]] = switched(i + 1);
    meta.nodes.push_back({.op = "Identity", .inputs = {switched(0)}, .name = scope + "pivot"});
    for (Node node : body.nodes) {
      node.name = scope + node.name;
      for (std::string& input : node.inputs) input = InlinedInput(input, scope, arguments);
      node.inputs.push_back("^" + scope + "pivot");
      if (TfNode{node}.Writes() || node.op.ends_with("If")) effects.push_back("^" + node.name);
      meta.nodes.push_back(std::move(node));
    }
    for (size_t i = 0; i < merges.size(); ++i)
      merges[i].inputs.push_back(InlinedInput(body.results[i], scope, arguments));
  }
  Node results{.op = "IdentityOfEach", .name = call.name};
  for (Node& merge : merges) {
    results.inputs.push_back(merge.name = absl::StrCat(call.name, "/merge_", results.inputs.size()));
    meta.nodes.push_back(merge);
  }
  results.inputs.insert(results.inputs.end(), effects.begin(), effects.end());
  std::ranges::copy_if(call.inputs, std::back_inserter(results.inputs),
                       [](const auto& each) { return each.starts_with('^'); });
  meta.nodes[index] = results;
}

// A run is given its batches, so each array of the pipeline becomes a placeholder.
void CutPipeline(size_t index, MetaGraph& meta) {
  const Node source = meta.nodes[index];
  Node arrays{.op = "IdentityOfEach", .name = source.name};
  for (int i = 0; source.attributes.contains(absl::StrCat("dtype_", i)) && source.name.size() <= kLongestName; ++i) {
    const Attributes type = {{"dtype", source.Int(absl::StrCat("dtype_", i))},
                             {"shape", source.Get<Ints>(absl::StrCat("shape_", i))}};
    arrays.inputs.push_back(absl::StrCat(source.name, "/", i));
    meta.nodes.push_back({.op = "Placeholder", .attributes = type, .name = arrays.inputs.back()});
  }
  meta.nodes[index] = arrays;
}

}  // namespace

Port TfNode::Input(size_t index) const {
  if (index >= in.size()) Refuse(Corrupt("the node ", name, " (", op, ") lacks an input."));
  return in[index];
}

bool TfNode::IsAny(std::initializer_list<std::string_view> ops) const { return std::ranges::count(ops, op) > 0; }

bool TfNode::Writes() const {
  const std::string_view plain = absl::StripPrefix(absl::StripPrefix(op, "Resource"), "Sparse");
  return plain.starts_with("Assign") || plain.starts_with("Apply") || plain == "StridedSliceAssign" ||
         (plain.starts_with("Scatter") && op != "ScatterNd");
}

TfGraph::TfGraph(MetaGraph meta) : collections_(std::move(meta.collections)), version_(meta.version) {
  // Branches may hold branches, and so the list grows.
  const size_t most_nodes = std::min(meta.nodes.size() * 20 + 10'000, limits::kGraphEntries);
  for (size_t i = 0; i < meta.nodes.size(); ++i) {
    if (meta.nodes[i].op == "If" || meta.nodes[i].op == "StatelessIf") InlineIf(i, meta);
    if (IsEndOfPipeline(meta.nodes[i])) CutPipeline(i, meta);
    if (meta.nodes.size() > most_nodes)
      Refuse(Invalid("its graph has more than ", most_nodes, " nodes, which is the limit."));
  }
  for (Node& node : meta.nodes) {
    index_of_[node.name] = size();
    nodes_.push_back({std::move(node)});
  }
  for (TfNode& node : nodes_) {
    for (const std::string_view input : node.inputs)
      input.starts_with('^') ? node.after.push_back(PortOf(input.substr(1)).node) : node.in.push_back(PortOf(input));
  }
  // Only what a value needs is translated, so a reader of an If skips its other results.
  for (TfNode& node : nodes_) {
    for (Port& input : node.in) {
      for (int i = 0; i < kLongestChain && (*this)[input].op == "IdentityOfEach"; ++i) {
        node.after.push_back(input.node);
        input = (*this)[input].Input(input.output);
      }
    }
  }
}

Port TfGraph::PortOf(std::string_view name) const {
  const std::pair<std::string_view, std::string_view> parts = absl::StrSplit(name, absl::MaxSplits(':', 1));
  const auto found = index_of_.find(parts.first);
  int output = 0;
  if (found == index_of_.end() || (!parts.second.empty() && (!absl::SimpleAtoi(parts.second, &output) || output < 0)))
    Refuse(Corrupt("the graph lacks its node ", name, "."));
  return {found->second, output};
}

std::optional<int> TfGraph::Find(const std::string& name) const {
  const auto found = index_of_.find(name);
  return found == index_of_.end() ? std::nullopt : std::optional(found->second);
}

std::vector<int> TfGraph::Collection(const std::string& name) const {
  std::vector<int> nodes;
  for (const std::string& each : collections_.contains(name) ? collections_.at(name) : Strings())
    nodes.push_back(PortOf(each).node);
  return nodes;
}

bool TfGraph::ChoosesBranch(int node) const {
  return nodes_[node].op == "Identity" && !nodes_[node].in.empty() && (*this)[nodes_[node].in[0]].op == "Switch";
}

std::vector<int> TfGraph::Ancestors(const std::vector<int>& roots, Edges edges) const {
  std::vector<int> order;
  std::vector<bool> is_seen(nodes_.size());
  std::vector<std::pair<int, bool>> pending;  // With whether its inputs are done.
  for (auto root = roots.rbegin(); root != roots.rend(); ++root) pending.emplace_back(*root, false);
  while (!pending.empty()) {
    const auto [node, is_ready] = pending.back();
    pending.pop_back();
    if (is_ready) order.push_back(node);
    if (is_ready || is_seen[node]) continue;
    is_seen[node] = true;
    pending.emplace_back(node, true);
    for (const int earlier : nodes_[node].after) {
      if (edges == Edges::kAll || ChoosesBranch(earlier)) pending.emplace_back(earlier, false);
    }
    for (auto input = nodes_[node].in.rbegin(); input != nodes_[node].in.rend(); ++input)
      pending.emplace_back(input->node, false);
  }
  return order;
}

Port TfGraph::Through(Port port) const {
  for (int i = 0; i < kLongestChain && (*this)[port].IsAny({"Identity", "CheckNumerics"}); ++i)
    port = (*this)[port].Input(0);
  return port;
}

std::optional<int> TfGraph::VariableOf(Port port) const {
  for (int i = 0; i < kLongestChain && !(*this)[port].IsVariable(); ++i) {
    // An Assign gives the variable itself.
    if (!(*this)[port].IsAny({"Identity", "ReadVariableOp", "Switch", "RefSwitch", "Enter", "RefEnter", "Assign"}))
      break;
    port = (*this)[port].Input(0);
  }
  return (*this)[port].IsVariable() ? std::optional(port.node) : std::nullopt;
}

}  // namespace onnx_resume::tf1
