#include "plugin/trainer/probe.h"

#include <algorithm>

#include "converters/config/config.h"
#include "onnx_ext/gradient/differentiate.h"
#include "onnx_ext/lower/forward_part.h"
#include "onnx_ext/run/build_model.h"
#include "plugin/trainer/dataset.h"

namespace onnx_resume {
namespace {

constexpr const char* kDrawsName = "draws";

// The table, repeated as often as `indices` need.
Value Repeated(Value table, Value indices) {
  return Emit("Gather", {table, Mod(indices, ScalarOf(BuilderOf(table), DimOf(table, 0), DType::kInt64))});
}

bool Reads(Value value, std::span<const Value> leaves) {
  return std::ranges::any_of(BuilderOf(value).LeavesOf({value}), [&](Value read) {
    return std::ranges::any_of(leaves, [&](Value leaf) { return leaf.Is(read); });
  });
}

// The terms of the loss that read no target.
Value Penalties(Value loss, std::span<const Value> targets) {
  GraphBuilder& builder = BuilderOf(loss);
  if (!Reads(loss, targets)) return loss;
  Value sum = builder.Constant(0, DType::kFloat32);
  if (builder.ProducerOf(loss) < 0) return sum;
  const BuiltNode& node = builder.node(builder.ProducerOf(loss));
  const bool passes_on = node.op == "Identity" || node.op == "ReduceSum" || node.op == "ReduceMean";
  for (const Value term : node.op == "Add" ? node.in : passes_on ? Values{node.in[0]} : Values()) {
    if (builder.TypeOf(term).shape == Shape{}) sum = sum + Penalties(term, targets);
  }
  return sum;
}

// Each element has a factor of its own, so that no error cancels another, not even behind a softmax.
Value WeightedSum(const Values& predictions) {
  GraphBuilder& builder = BuilderOf(predictions.at(0));
  Value sum = builder.Constant(0, DType::kFloat32);
  for (const Value prediction : predictions) {
    if (!IsFloat(prediction.dtype())) continue;
    const Dim count = Product(DimsOf(prediction));
    const Value factors = (ToFloat(Mod(Iota(builder, count) * 37, 101)) - 50) / 50;
    sum = sum + Sum(ReshapeTo(prediction, {count}) * factors);
  }
  return sum;
}

// For each float that `roots` are computed from: its number of elements, their sum, and the sum of their squares.
Value Summaries(GraphBuilder& builder, const Values& roots) {
  Values rows;
  for (const int index : builder.Ancestors(roots)) {
    const BuiltNode& node = builder.node(index);
    if (node.depth > 0 || node.op == "Constant" || node.out[0].dtype() != DType::kFloat32) continue;
    const Value flat = ReshapeTo(node.out[0], {-1});
    rows.push_back(Concat({ToFloat(Emit("Shape", {flat})), Sum(flat, {0}, /*keep_axes=*/true),
                           Sum(Square(flat), {0}, /*keep_axes=*/true)},
                          0));
  }
  return ReshapeTo(Concat(rows, 0), {-1, 3});
}

}  // namespace

Probe::Probe(const Model& model, const Run& run, const Json& options, int threads) {
  Config config(options);
  const std::string objective_kind = config.Choice("objective", {"loss", "outputs", "penalties"});
  const bool summarizes = config.Flag("summaries");
  config.Finish();

  Value table;
  Values draws;
  const auto table_in = [&](GraphBuilder& builder) {
    return table ? table : table = builder.Leaf({builder.UniqueName(kDrawsName), {DType::kFloat32, Shape{-1}}});
  };
  // Draws of one size are now equal, but each is still counted.
  const auto draw_at = [&](Value indices) {
    return draws.emplace_back(BuilderOf(indices).Distinct(Repeated(table_in(BuilderOf(indices)), indices)));
  };
  const auto intercept = [&](const Node& node, const Values& inputs) -> Values {
    if (node.Is(kTrainingDomain, "Gradient")) return inputs;
    if (const Value indices = Noise::DrawOf(node, inputs).indices) return {draw_at(indices)};
    // The source draws for each element of a mask, and so must we.
    const Noise::Grid grid = Noise::GridOf(node, inputs);
    if (std::erase_if(draws, [&](Value draw) { return draw.Is(grid.draw); }) == 0) return {};
    const Dims dims = DimsOf(inputs[1]);
    return {LessOrEqual(grid.rate, ReshapeTo(draw_at(Iota(BuilderOf(grid.draw), Product(dims))), dims))};
  };
  TrainingStep step = LowerStep(WithoutUpdate(model, run), {.intercept = intercept});
  GraphBuilder& builder = *step.builder;
  const std::span<const Value> targets = std::span(step.data).subspan(step.model_input_count);
  const Value objective = objective_kind == "loss"      ? step.loss
                          : objective_kind == "outputs" ? WeightedSum(step.predictions)
                                                        : Penalties(step.loss, targets);

  Values outputs;
  const auto add_result = [&](std::string name, Value value) {
    result_names_.push_back(std::move(name));
    outputs.push_back(builder.Distinct(value));
  };
  for (const auto& [check, holds] : step.checks) {
    if (objective_kind != "loss" && Reads(holds, targets)) continue;
    check_messages_.push_back(check.message);
    add_result(kCheckPrefix + check.name, holds);
  }
  add_result(kLossName, ToFloat(objective));
  for (size_t i = 0; i < step.predictions.size() && objective_kind == "outputs"; ++i)
    add_result(kPredictionPrefix + model.graph.outputs[i].name, step.predictions[i]);
  Values trained;
  for (const TrainingStep::State& state : step.state) {
    if (state.next.Is(state.now)) {
      trained.push_back(state.now);
    } else if (objective_kind != "penalties") {
      add_result(kNextPrefix + state.name, IsFloat(state.next.dtype()) ? ToFloat(state.next) : state.next);
    }
  }
  const std::vector<int> used = builder.Ancestors(outputs);
  for (size_t i = 0; i < draws.size(); ++i) {
    if (std::ranges::binary_search(used, builder.ProducerOf(draws[i])))
      add_result(absl::StrCat("drawn/", i), Emit("Size", {draws[i]}));
  }

  if (summarizes) {
    add_result("summaries", Summaries(builder, outputs));
  } else {
    const Values gradients = Differentiate({objective}, {FullLike(objective, 1)}, trained, {});
    Ints order = AxisRange(0, std::ssize(trained));
    std::erase_if(order, [&](int64_t i) { return !gradients[i]; });
    // The backward pass comes first to the weights that are nearest the loss.
    std::ranges::stable_sort(order, {}, [&](int64_t i) { return builder.ProducerOf(gradients[i]); });
    for (const int64_t i : order) add_result("gradient/" + builder.NameOf(trained[i]), ToFloat(gradients[i]));
  }

  model_input_count_ = step.model_input_count;
  Values inputs(step.data.begin(), step.data.end() - (objective_kind == "loss" ? 0 : std::ssize(targets)));
  for (const Value input : inputs) data_inputs_.push_back(builder.InfoOf(input));
  for (const TrainingStep::State& state : step.state) step.fixed.emplace_back(state.now, state.saved);
  for (const auto& [leaf, tensor] : step.fixed) weights_.push_back({builder.NameOf(inputs.emplace_back(leaf)), tensor});
  inputs.push_back(table_in(builder));
  weights_.push_back({kDrawsName, Tensor::Filled(DType::kFloat32, {1}, 0.5)});
  session_ = std::make_unique<SessionChain>(
      CutIntoSegments(ModelOf(builder, step.opsets, inputs, {}, outputs), builder, SessionChain::MostSegments(threads)),
      threads);
}

Json Probe::Step(const std::vector<NamedTensor>& given, std::vector<NamedTensor>& results) {
  std::vector<Tensor> inputs = InOrder(given, data_inputs_, model_input_count_);
  absl::flat_hash_map<std::string, Tensor> replaced;
  for (const auto& [name, tensor] : given) replaced[name] = tensor;
  for (const auto& [name, tensor] : weights_)
    inputs.push_back(replaced.contains(name) ? replaced[name].Cast(tensor.dtype()) : tensor);
  const std::vector<Tensor> outputs = session_->Run(inputs);
  for (size_t i = 0; i < check_messages_.size(); ++i) {
    if (outputs[i].Item() == 0) return {{"failed", check_messages_[i]}};
  }
  for (size_t i = check_messages_.size(); i < outputs.size(); ++i) results.push_back({result_names_[i], outputs[i]});
  return Json::object();
}

}  // namespace onnx_resume
