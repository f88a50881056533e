#include "converters/graph/forward.h"

#include <absl/strings/strip.h>

#include <algorithm>
#include <set>

#include "base/refusal.h"
#include "converters/config/options.h"
#include "converters/graph/batch_checks.h"
#include "onnx_ext/expansion/importer.h"
#include "onnx_ext/proto/onnx_tools.h"
#include "onnx_ext/run/build_model.h"
#include "onnx_ext/run/manifest.h"

namespace onnx_resume {
namespace {

constexpr int64_t kLargestConstant = 1024;

// The nodes that differ between inference and training, or that would not train as their source did.
class Rewriter {
 public:
  Rewriter(const SourceGraph& source, const ForwardHooks& hooks, const absl::flat_hash_map<int, size_t>& parameter_of,
           const Importer& importer, Forward& forward, Run& run, bool training)
      : source_(source),
        hooks_(hooks),
        parameter_of_(parameter_of),
        importer_(importer),
        forward_(forward),
        run_(run),
        network_(*forward.network),
        builder_(network_.builder),
        training_(training) {}

  Values operator()(const Node& node, const Values& inputs) const {
    if (!node.domain.empty()) return {};
    if (node.op == "Dropout") return Dropout(node, inputs);
    if (node.op == "BatchNormalization") return BatchNormalization(node, inputs);
    if (node.op == "Where") return SafeSoftmax(node, inputs);
    if (node.op == "Log") return LogOfSigmoid(inputs.at(0));
    if (!training_) return {};
    CheckIndices(node, inputs);
    if (node.op == "Gather") return Lookup(node, inputs);
    return node.op.starts_with("Random") || node.op == "Bernoulli" ? Values{Random(node, inputs)} : Values();
  }

 private:
  // ONNX counts a negative index from the end, where PyTorch refuses it.
  void CheckIndices(const Node& node, const Values& inputs) const {
    if (node.op == "SoftmaxCrossEntropyLoss" || node.op == "NegativeLogLikelihoodLoss") {
      IndexRange classes{"a class", DimOf(inputs.at(0), 1)};
      if (node.attributes.contains("ignore_index")) classes.ignored = node.Int("ignore_index");
      RequireInRange(inputs.at(1), classes, network_, run_);
    }
    if (!source_.from_torch() || source_.is_captured() || inputs.size() < 2 || !inputs[0] ||
        !builder_.TypeOf(inputs[0]).shape)
      return;
    if (node.op == "GatherElements" || node.op == "ScatterElements")
      RequireInRange(inputs[1], {"an index", DimOf(inputs[0], node.Int("axis"))}, network_, run_);
    if (const Tensor* depth = node.op == "OneHot" ? builder_.ConstantOf(inputs[1]) : nullptr)
      RequireInRange(inputs[0], {"a class", depth->ToInts().at(0)}, network_, run_);
  }

  Values Dropout(const Node& node, const Values& inputs) const {
    const Value x = inputs.at(0);
    const Value mode = inputs.size() > 2 ? inputs[2] : Value();
    const Tensor* fixed_mode = mode ? builder_.ConstantOf(mode) : nullptr;
    // Attention dropout is exported without a mode.
    const bool switched_off = fixed_mode && fixed_mode->Item() == 0 && source_.in_training_mode;
    const Value rate = inputs.size() > 1 && inputs[1] ? inputs[1] : builder_.Constant(0.5, DType::kFloat32);
    const Tensor* fixed_rate = builder_.ConstantOf(rate);
    if (!training_ || switched_off || (fixed_rate && fixed_rate->Item() == 0))
      return {x, Full(builder_, DimsOf(x), 1, DType::kBool)};
    if (!fixed_rate)
      Refuse(Unsupported("the ratio of ", node.Label(), " is computed at run time. Make it a constant."));
    forward_.has_dropout = true;
    const Value mask = network_.noise.DropoutMask(DimsOf(x), fixed_rate->Item(), importer_.item_number());
    return {x * network_.noise.IfActive(mask, 1), Greater(mask, 0)};
  }

  Value Random(const Node& node, const Values& inputs) const {
    const Ints shape = node.Get<Ints>("shape");
    const Dims dims = inputs.empty() ? Dims(shape.begin(), shape.end()) : DimsOf(inputs[0]);
    if (node.op.starts_with("RandomNormal"))
      return network_.noise.Normal(dims, importer_.item_number()) * node.Get("scale", 1.0F) + node.Get("mean", 0.0F);
    const Value uniform = network_.noise.Uniform(dims, importer_.item_number());
    if (node.op == "Bernoulli")
      return Cast(Less(uniform, inputs.at(0)), DTypeFromOnnx(node.Int("dtype", static_cast<int64_t>(DType::kFloat32))));
    return uniform * (node.Get("high", 1.0F) - node.Get("low", 0.0F)) + node.Get("low", 0.0F);
  }

  Values BatchNormalization(const Node& node, const Values& inputs) const {
    const Value x = inputs.at(0);
    const bool tracked = parameter_of_.contains(inputs.at(3).id()) && parameter_of_.contains(inputs.at(4).id());
    const BatchNormUse use = tracked ? hooks_.batch_norm(node, parameter_of_.at(inputs[3].id()), x.rank())
                                     : BatchNormUse{node.Int("training_mode") != 0};
    const float epsilon = node.Get("epsilon", 1e-5F);
    if (!use.trains || (tracked && !training_))
      return {Emit("BatchNormalization", inputs, {{"epsilon", epsilon}}), inputs[3], inputs[4]};
    const Moments batch = ChannelMoments(x);
    if (tracked) Track(use, batch, inputs);
    const double kept = node.Get("momentum", 0.9F);
    return {NormalizeChannels(x, batch, inputs[1], inputs[2], epsilon), inputs[3] * kept + batch.mean * (1 - kept),
            inputs[4] * kept + batch.variance * (1 - kept)};
  }

  void Track(const BatchNormUse& use, const Moments& batch, const Values& inputs) const {
    // A layer may be called more than once.
    const auto latest = [&](size_t parameter, Value stored) -> Value& {
      return network_.statistics.try_emplace(parameter, stored).first->second;
    };
    Value share = builder_.Constant(1 - use.momentum, DType::kFloat32);
    if (use.counter) {
      Value& batches = latest(*use.counter, network_.parameters[*use.counter]);
      batches = batches + 1;
      if (use.cumulative) share = 1 / ToFloat(batches);
    }
    const Value samples =
        ScalarOf(builder_, DimOf(inputs[0], 0) * Product(DimsOf(inputs[0], 2, inputs[0].rank())), DType::kFloat32);
    const Value variance = use.unbiased ? batch.variance * (samples / Max(samples - 1, 1)) : batch.variance;
    for (const auto& [stored, sample] : {std::pair(inputs[3], batch.mean), std::pair(inputs[4], variance)}) {
      Value& running = latest(parameter_of_.at(stored.id()), stored);
      running = running * (1 - share) + sample * share;
    }
  }

  Values Lookup(const Node& node, const Values& inputs) const {
    if (!parameter_of_.contains(inputs.at(0).id()) || node.Int("axis") != 0 || inputs[0].rank() != 2 ||
        !IsFloat(inputs[0].dtype()))
      return {};
    const size_t table = parameter_of_.at(inputs[0].id());
    std::vector<Network::Lookup>& lookups = network_.lookups[table];
    const Value ids = Cast(inputs.at(1), DType::kInt64);
    if (hooks_.is_embedding && hooks_.is_embedding(table))
      RequireInRange(ids, {"an id", DimOf(inputs[0], 0)}, network_, run_);
    // Two lookups of the same ids each have their own gradient.
    const Value rows =
        lookups.emplace_back(ids, Emit("Gather", {inputs[0], lookups.empty() ? inputs[1] : builder_.Distinct(ids)}))
            .rows;
    const std::optional<int64_t> padding = hooks_.padding_row ? hooks_.padding_row(table) : std::nullopt;
    return {padding ? Where(Unsqueeze(Equal(ids, static_cast<double>(*padding)), {-1}), StopGradient(rows), rows)
                    : rows};
  }

  // Exporters write log(sigmoid(x)) and log(1 - sigmoid(x)) as they read, and those lose all digits for a large x.
  Values LogOfSigmoid(Value p) const {
    if (const Values sigmoid = OperandsOf(p, "Sigmoid"); !sigmoid.empty()) return {-Softplus(-sigmoid[0])};
    const Values difference = OperandsOf(p, "Sub");
    const Tensor* one = difference.empty() ? nullptr : builder_.ConstantOf(difference[0]);
    if (!one || one->count() != 1 || one->Item() != 1 || difference[0].rank() > difference[1].rank()) return {};
    const Values sigmoid = OperandsOf(difference[1], "Sigmoid");
    return sigmoid.empty() ? Values() : Values{-Softplus(sigmoid[0])};
  }

  Values OperandsOf(Value x, std::string_view op) const {
    const int producer = builder_.ProducerOf(x);
    return producer >= 0 && builder_.node(producer).op == op ? builder_.node(producer).in : Values();
  }

  // Where(IsNaN(s), 0, s) mends the softmax s of a row that is masked whole, but its gradient would still be NaN.
  Values SafeSoftmax(const Node& node, const Values& inputs) const {
    const int test = builder_.ProducerOf(inputs.at(0));
    const int producer = builder_.ProducerOf(inputs.at(2));
    if (test < 0 || producer < 0 || builder_.node(test).op != "IsNaN" || !builder_.node(test).in[0].Is(inputs[2]))
      return {};
    const BuiltNode& softmax = builder_.node(producer);
    if (softmax.op != "Softmax") return {};
    const int64_t axis = softmax.Int("axis", -1);
    const auto row_maximum = [&](Value x) { return Reduce("ReduceMax", x, {axis}, /*keep_axes=*/true); };
    // Of float32 or bfloat16, and of float16.
    const auto is_lowest = [](Value x) { return Or(Less(x, -3.38e38), Equal(x, -65504)); };
    const Value scores = softmax.in[0];
    const Value bias = axis == -1 ? AttentionBias(node, scores) : Value();
    const Value masked = bias ? is_lowest(row_maximum(bias)) : Equal(row_maximum(scores), -INFINITY);
    return {Where(masked, inputs[1], Softmax(Where(masked, 0, scores), axis))};
  }

  // PyTorch exports attention under a boolean mask as (q * s) @ (k * s) + bias. Where a key is hidden, newer exporters
  // put the lowest float in the bias and not -inf, so their own test for NaN misses a query that may see no key.
  // An optimizer may have dropped a scale of 1, and then only the node's origin tells.
  Value AttentionBias(const Node& node, Value scores) const {
    const Values sum = OperandsOf(scores, "Add");
    const Values product = sum.empty() ? Values() : OperandsOf(sum[0], "MatMul");
    if (product.empty() || sum[1].rank() < 1) return {};
    if (MetadataOf(node, "namespace").find("scaled_dot_product_attention") != std::string::npos) return sum[1];
    const Values query = OperandsOf(product[0], "Mul");
    const Values key = OperandsOf(product[1], "Mul");
    return !query.empty() && !key.empty() && query[1].Is(key[1]) ? sum[1] : Value();
  }

  const SourceGraph& source_;
  const ForwardHooks& hooks_;
  const absl::flat_hash_map<int, size_t>& parameter_of_;
  const Importer& importer_;
  Forward& forward_;
  Run& run_;
  Network& network_;
  GraphBuilder& builder_;
  bool training_;
};

// Names that the run file gives another meaning.
bool IsReserved(const std::string& name) {
  return name == kStepName || name == kLossName || name == kRateName || name == "y";
}

void KeepLargeConstants(const SourceGraph& source, Binding& binding, Run& run) {
  std::set<std::string> taken;
  for (const ValueInfo& input : source.model.graph.inputs) taken.insert(input.name);
  const auto free_name = [&](std::string name) {
    while (IsReserved(name) || !taken.insert(name).second) name += "_";
    return name;
  };
  for (Parameter& parameter : run.parameters) parameter.name = free_name(parameter.name);
  Strings constants;
  for (const auto& [name, tensor] : source.model.graph.initializers) {
    if (binding.places.contains(name)) continue;
    if (IsFloat(tensor.dtype()) && tensor.count() > 1 && !SignatureOf(tensor).uniform) constants.push_back(name);
    // All of a capture's are in the state dict, as the base model of an adapter is.
    if (tensor.count() <= kLargestConstant && !source.is_captured()) continue;
    binding.places[name] = {run.parameters.size(), AxisRange(0, std::ssize(tensor.shape()))};
    run.parameters.push_back({free_name(source.is_captured() ? WithoutWrappers(name) : name), tensor});
  }
  if (constants.empty()) return;
  if (source.is_captured())
    return run.Conclude("The checkpoint lacks these, so they are the model's: " + SomeOf(constants) + ".");
  run.Ask({"Has the exporter computed " + SomeOf(constants) +
               " from a weight? Then export the graph without constant folding.",
           "",
           {},
           "These tensors of the graph are constants: " + SomeOf(constants) + "."});
}

void DeclareInputs(const SourceGraph& source, Network& network, Run& run) {
  for (const ValueInfo& input : source.model.graph.inputs) {
    if (input.type.dtype == DType::kUnknown || !input.type.shape) {
      Refuse(Unsupported("the graph's input '", input.name,
                         "' is not a tensor of numbers with a known rank. Give it a type and a shape."));
    }
    if (IsReserved(input.name) && input.name != "y")
      Refuse(Invalid("a run needs the name of the graph's input '", input.name, "' for itself. Rename the input."));
    network.inputs.push_back(network.builder.Leaf(input));
  }
  if (const Shape first = network.inputs.empty() ? Shape() : network.inputs[0].shape();
      !first.empty() && first[0] >= 0) {
    run.Conclude(absl::StrCat("Every batch has ", first[0],
                              " rows, as the graph demands. For other sizes, export it with a dynamic first axis."));
  }
}

// An output check/<name> of the graph becomes a check of the step. The metadata has its message under that key.
void AddCheck(const std::string& output, Value holds, Network& network, Run& run) {
  const std::string message = std::exchange(network.metadata[output], "");
  network.metadata.erase(output);
  if (holds.dtype() != DType::kBool) Refuse(Invalid("the graph's output '", output, "' must be a bool."));
  const Tensor* constant = network.builder.ConstantOf(holds);
  if (constant && constant->count() == 1 && constant->Item() != 0) return;
  holds = ReshapeTo(holds, {});
  const std::string name(absl::StripPrefix(output, kCheckPrefix));
  if (name.starts_with(kBatchCheck) && !name.starts_with(kSizeCheck))
    return AddBatchCheck(holds, message.empty() ? "fails '" + output + "'." : message, network, run);
  if (std::ranges::any_of(network.checks, [&](Value earlier) { return earlier.Is(holds); })) return;
  network.checks.push_back(holds);
  run.checks.push_back({name, message.empty() ? "the graph's output '" + output + "' is false." : message});
}

void SeparateTargets(Network& network) {
  const Values read = network.builder.LeavesOf(network.outputs);
  const auto targets = std::ranges::stable_partition(
      network.inputs, [&](Value input) { return std::ranges::binary_search(read, input.id(), {}, &Value::id); });
  network.targets.assign(targets.begin(), targets.end());
  network.inputs.erase(targets.begin(), targets.end());
}

}  // namespace

Forward BuildForward(const SourceGraph& source, Binding binding, const ForwardHooks& hooks, Run& run) {
  const Graph& graph = source.model.graph;
  KeepLargeConstants(source, binding, run);
  Forward forward{std::make_unique<Network>(run.parameters, source.model.opsets.at(""))};
  Network& network = *forward.network;
  GraphBuilder& builder = network.builder;
  network.metadata = source.model.metadata;
  for (const Node& node : graph.nodes) {
    if (source.model.opsets.contains(node.domain))
      network.other_opsets[node.domain] = source.model.opsets.at(node.domain);
  }
  DeclareInputs(source, network, run);
  builder.Reserve(kLossName);
  builder.Reserve(kRateName);
  Strings served_names;
  // A captured graph's outputs with a slash are checks, the next values of buffers, or outputs as they are in training.
  const auto is_extra = [&](const std::string& name) {
    return source.is_captured() && name.find('/') != std::string::npos;
  };
  for (const ValueInfo& output : graph.outputs) {
    if (is_extra(output.name)) {
      served_names.emplace_back();
      continue;
    }
    served_names.push_back(builder.UniqueName(IsReserved(output.name) ? "model_" + output.name : output.name));
    if (served_names.back() != output.name && output.name != hooks.hidden_output)
      run.Conclude(absl::StrCat("The graph's output '", output.name, "' is called '", served_names.back(),
                                "' in the run, which needs that name."));
  }

  absl::flat_hash_map<int, size_t> parameter_of;
  std::vector<std::pair<std::string, Value>> leaves;
  for (const auto& [name, tensor] : graph.initializers) {
    const DType dtype = IsFloat(tensor.dtype()) ? DType::kFloat32 : tensor.dtype();
    const auto place = binding.places.find(name);
    if (place == binding.places.end()) {
      leaves.emplace_back(name, builder.Constant(tensor.Cast(dtype)));
      continue;
    }
    const Value weight = Cast(network.parameters[place->second.weight], dtype);
    parameter_of[weight.id()] = place->second.weight;
    const Value moved = Transpose(weight, place->second.permutation);
    leaves.emplace_back(name, ReshapeTo(moved, {tensor.shape().begin(), tensor.shape().end()}));
  }
  for (size_t i = 0; i < graph.inputs.size(); ++i) leaves.emplace_back(graph.inputs[i].name, network.inputs[i]);

  // The target is called y, so no value of the graph may be.
  Graph renamed = graph;
  const bool y_is_free = std::ranges::count(graph.inputs, "y", &ValueInfo::name) == 0;
  const auto rename = [&](std::string& name) { name = name == "y" && y_is_free ? "model/y" : name; };
  for (Node& node : renamed.nodes) {
    std::ranges::for_each(node.inputs, rename);
    std::ranges::for_each(node.outputs, rename);
  }
  for (ValueInfo& output : renamed.outputs) rename(output.name);
  for (auto& [name, value] : leaves) rename(name);

  for (const bool training : {false, true}) {
    Importer importer(builder, renamed, Widener(Json()), /*dropout=*/true);
    importer.Intercept(Rewriter(source, hooks, parameter_of, importer, forward, run, training));
    for (const auto& [name, value] : leaves) importer.Define(name, value);
    importer.Run();
    for (size_t i = 0; i < graph.outputs.size(); ++i) {
      const std::string in_training = kPredictionPrefix + graph.outputs[i].name;
      const bool has_two = source.is_captured() && std::ranges::count(graph.outputs, in_training, &ValueInfo::name) > 0;
      const Value output = importer.Find(training && has_two ? in_training : renamed.outputs[i].name);
      if (graph.outputs[i].name.starts_with(kCheckPrefix)) {
        if (training) AddCheck(graph.outputs[i].name, output, network, run);
        continue;
      }
      if (std::string_view name = graph.outputs[i].name; is_extra(graph.outputs[i].name)) {
        if (training && absl::ConsumePrefix(&name, kNextPrefix))
          network.statistics[binding.places.at(std::string(name)).weight] = output;
        continue;
      }
      const bool served = graph.outputs[i].name != hooks.hidden_output;
      if (served && !training) network.outputs.push_back(builder.Distinct(output, served_names[i]));
      if (served && training) network.predictions.push_back(output);
      if (training) forward.outputs.push_back(output);
      if (training) forward.output_names.push_back(graph.outputs[i].name);
    }
  }
  if (!hooks.hidden_output.empty()) SeparateTargets(network);
  const auto is_other_float = [](const Parameter& each) {
    return IsFloat(each.value.dtype()) && each.value.dtype() != DType::kFloat32;
  };
  if (!source.was_float32 || std::ranges::any_of(run.parameters, is_other_float)) {
    run.Assume(
        "Tensors that are not float32 keep their type in the file, but the graph's inputs, its outputs and each step "
        "are float32.");
  }
  if (forward.has_dropout)
    run.Assume("Dropout keeps the graph's dropout rates, but draws different random numbers than the source.");
  return forward;
}

}  // namespace onnx_resume
