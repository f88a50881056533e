// Builds a Network from a TensorFlow 1 graph, once for inference and once for training.
#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/str_join.h>

#include <algorithm>

#include "converters/tensorflow/operators.h"
#include "converters/tensorflow/session.h"
#include "onnx_ext/run/build_model.h"

namespace onnx_resume::tf1 {
namespace {

bool IsDrawn(Port port, const TfGraph& graph, int depth) {
  const TfNode& node = graph[port];
  const auto is_drawn = [&](Port input) { return IsDrawn(input, graph, depth - 1); };
  return node.op == "RandomUniform" ||
         (depth > 0 && node.in.size() <= 2 && node.IsAny({"Floor", "Cast", "GreaterEqual", "Add", "AddV2", "Mul"}) &&
          std::ranges::any_of(node.in, is_drawn));
}

// Each version of tf.nn.dropout scales its input, and then multiplies by a mask or selects with one.
std::optional<Port> InputOfDropout(const TfNode& node, const TfGraph& graph) {
  if (!node.IsAny({"Mul", "SelectV2"}) || node.in.size() < 2) return std::nullopt;
  const Port mask = node.in[node.op == "Mul" ? 1 : 0];
  const TfNode& scaled = graph[node.in[node.op == "Mul" ? 0 : 1]];
  const bool is_dropout = graph[mask].IsAny({"Floor", "Cast", "GreaterEqual"}) && IsDrawn(mask, graph, /*depth=*/4) &&
                          scaled.IsAny({"Mul", "RealDiv", "Div"}) && absl::StrContains(node.name, "dropout");
  return is_dropout ? std::optional(scaled.Input(0)) : std::nullopt;
}

bool IsNamedLikeTraining(const TfNode& placeholder) {
  const std::string lower = absl::AsciiStrToLower(placeholder.name);
  return absl::StrContains(lower, "train") || absl::StrContains(lower, "phase");
}

class NetworkBuilder {
 public:
  explicit NetworkBuilder(Session& session)
      : s_(session),
        g_(session.graph),
        run_(session.assembly.run),
        network_(std::make_unique<Network>(run_.parameters)) {}

  std::unique_ptr<Network> Build() && {
    GraphBuilder& builder = network_->builder;
    builder.Reserve(kLossName);
    builder.Reserve(kRateName);
    const Port loss = LossOf(s_);
    const std::vector<int> moves = MovesOfStatistics();
    std::vector<int> roots = moves;
    roots.push_back(loss.node);
    DeclarePlaceholders(g_.Ancestors(roots));
    std::set<int> data;
    for (const auto& [node, leaf] : data_) data.insert(node);
    const std::vector<Port> predictions = PredictionsBefore(loss, data, g_);

    Evaluator inference = EvaluatorFor(/*training=*/false);
    for (const Port prediction : predictions)
      network_->outputs.push_back(builder.Distinct(Taken(inference, prediction), builder.UniqueName("output")));
    Evaluator training = EvaluatorFor(/*training=*/true);
    for (const Port prediction : predictions) network_->predictions.push_back(Taken(training, prediction));
    network_->loss = Sum(Taken(training, loss));
    for (const int move : moves) TakeStatistic(move, training({move}));
    RequireOrderlessStatistics();

    const Values read = builder.LeavesOf(network_->outputs);
    for (const auto& [node, leaf] : data_)
      (std::ranges::binary_search(read, leaf.id(), {}, &Value::id) ? network_->inputs : network_->targets)
          .push_back(leaf);
    run_.Conclude("The loss is the node " + g_[loss].name + ".");
    return std::move(network_);
  }

 private:
  Value Taken(Evaluator& evaluator, Port port) const {
    const Flow flow = evaluator(port);
    if (!flow.value || flow.taken) Refuse(Unsupported(g_[port].name, " is on a branch that is not always taken."));
    return flow.value;
  }

  // The nodes that move running statistics. A loop may run `update_ops` beside its train op, or forget them.
  std::vector<int> MovesOfStatistics() const {
    const auto moves_behind = [&](const std::vector<int>& roots) {
      std::vector<int> nodes = g_.Ancestors(roots, TfGraph::Edges::kAll);
      std::erase_if(nodes, [&](int each) {
        return !g_[each].Writes() || !s_.parameter_of.contains(VariableMovedBy(each)) ||
               IsTrained(VariableMovedBy(each));
      });
      return nodes;
    };
    std::vector<int> roots = s_.train_ops;
    const std::vector<int> optional = moves_behind(g_.Collection("update_ops"));
    const auto has_moved = [&](int move) { return !SignatureOf(s_.saved.at(VariableMovedBy(move))).uniform; };
    if (run_.step == 0 || std::ranges::any_of(optional, has_moved))
      roots.insert(roots.end(), optional.begin(), optional.end());
    return moves_behind(roots);
  }

  int VariableMovedBy(int node) const { return g_.VariableOf(g_[node].Input(0)).value_or(-1); }
  bool IsTrained(int variable) const { return s_.trained.contains(variable); }

  void TakeStatistic(int move, const Flow& next) {
    if (!next.value) return;
    const size_t index = s_.parameter_of.at(VariableMovedBy(move));
    if (next.taken || next.value.shape() != run_.parameters[index].value.shape() ||
        !network_->statistics.emplace(index, next.value).second) {
      Refuse(Unsupported("a step moves ", run_.parameters[index].name, " twice, or only for some batches."));
    }
  }

  // Whether a node would read a statistic before or after it moves is up to TensorFlow's threads.
  void RequireOrderlessStatistics() const {
    const auto require_unread = [&](Value root, std::optional<size_t> own) {
      for (const Value leaf : network_->builder.LeavesOf({root})) {
        const size_t index = std::ranges::find_if(network_->parameters, [&](Value each) { return each.Is(leaf); }) -
                             network_->parameters.begin();
        if (index != own && network_->statistics.contains(index))
          Refuse(Unsupported("a step both reads and moves ", run_.parameters[index].name, "."));
      }
    };
    require_unread(network_->loss, std::nullopt);
    for (const auto& [index, next] : network_->statistics) require_unread(next, index);
  }

  // A placeholder is the batch, a switch for training, or a number that only the user knows.
  void DeclarePlaceholders(const std::vector<int>& nodes) {
    Strings open;
    for (const int index : std::set(nodes.begin(), nodes.end())) {
      const TfNode& node = g_[index];
      if (!node.IsPlaceholder()) continue;
      const Json& fed = s_.FeedOf(node);
      Shape shape = node.Get<Ints>("shape");
      if (fed.is_array()) shape.clear();
      for (const Json& extent : fed.is_array() ? fed : Json::array())
        shape.push_back(extent.is_null() ? -1 : extent.get<int64_t>());
      const bool is_flag = node.TypeIn("dtype") == DType::kBool;
      if (fed.is_number() || fed.is_boolean()) {
        numbers_[index] = fed.is_number() ? fed.get<double>() : fed == true;
      } else if (!shape.empty()) {
        DeclareData(index, shape);
      } else if (is_flag && IsNamedLikeTraining(node)) {
        numbers_[index] = 1;
        run_.Ask({"Did the loop feed " + node.name + " another value than True?",
                  "feed",
                  {node.name + "=False"},
                  "The loop feeds " + node.name + " True."});
      } else {
        open.push_back(absl::StrCat("--feed '", node.name, is_flag ? "=True|False'" : "=N'"));
      }
    }
    if (open.empty()) return;
    Refuse(
        Invalid("the graph does not say what the loop fed some placeholders. Give each its number, or for an array "
                "its shape, as in y=[None,10]: ",
                absl::StrJoin(open, " ")));
  }

  void DeclareData(int index, const Shape& shape) {
    const TfNode& node = g_[index];
    GraphBuilder& builder = network_->builder;
    const DType dtype = node.TypeIn("dtype");
    if (dtype == DType::kUnknown) Refuse(Unsupported("the placeholder ", node.name, " is not numeric."));
    Strings axis_names(shape.size());
    if (shape[0] < 0) axis_names[0] = "batch";
    data_[index] =
        builder.Leaf({builder.UniqueName(node.name), {IsFloat(dtype) ? DType::kFloat32 : dtype, shape}, axis_names});
  }

  Flows Leaf(int index, Evaluator& evaluator, bool training) const {
    const TfNode& node = g_[index];
    const DType dtype = evaluator.Widened(node.TypeIn("dtype"));
    if (data_.contains(index)) return {{Cast(data_.at(index), dtype)}};
    if (numbers_.contains(index)) {
      // Any other switch, such as is_test, is the other way round at inference.
      const double at_inference = IsNamedLikeTraining(node) ? 0 : 1 - numbers_.at(index);
      return {evaluator.Scalar(dtype == DType::kBool && !training ? at_inference : numbers_.at(index), dtype)};
    }
    if (index == s_.counter) {
      if (!training) Refuse(Unsupported("the model's output depends on the global step."));
      return {{Cast(network_->step, dtype)}};
    }
    if (!s_.parameter_of.contains(index))
      Refuse(Invalid("the checkpoint lacks this variable. Save all the variables."));
    return {{Cast(network_->parameters[s_.parameter_of.at(index)], dtype)}};
  }

  Flows Translate(Evaluator& evaluator, const TfNode& node, const Flows& inputs, bool training) {
    if (node.IsVariable() || node.IsPlaceholder()) return Leaf(static_cast<int>(&node - &g_[0]), evaluator, training);
    network_->builder.SetPrefix(node.name + "/");
    if (const std::optional<Port> undropped = InputOfDropout(node, g_)) {
      const Value x = evaluator(*undropped).value;
      if (!training) return {{x}};
      run_.Assume("Dropout keeps the graph's dropout rates, but draws different random numbers than the source.");
      return {{network_->noise.IfActive(ReshapeTo(evaluator.Arithmetic(node, inputs).value_or(Flow()).value, DimsOf(x)),
                                        x)}};
    }
    return TranslateOperator({node, inputs, evaluator, *network_, run_, training});
  }

  Evaluator EvaluatorFor(bool training) {
    return {g_, network_->builder, /*keeps_float64=*/false,
            [this, training](Evaluator& evaluator, const TfNode& node, const Flows& inputs) {
              return Translate(evaluator, node, inputs, training);
            }};
  }

  Session& s_;
  const TfGraph& g_;
  Run& run_;
  std::unique_ptr<Network> network_;
  std::map<int, Value> data_;
  std::map<int, double> numbers_;  // In training.
};

}  // namespace

std::unique_ptr<Network> BuildNetwork(Session& session) { return NetworkBuilder(session).Build(); }

}  // namespace onnx_resume::tf1
