#include "converters/keras/layers/layer_call.h"

#include <algorithm>

#include "converters/graph/batch_checks.h"

namespace onnx_resume::keras {

LayerCall::LayerCall(Tracer& tracer, const Json& layer, const Place& place, Arguments arguments, bool in_training)
    : config(Member(layer, "config")),
      keywords(arguments.kwargs),
      training(in_training),
      tracer_(tracer),
      class_name_(TextMember(layer, "class_name")),
      name_(LayerName(layer)),
      place_(place),
      arguments_(std::move(arguments)) {
  config.Ignore({"name", "trainable", "batch_input_shape", "shared_object_id", "seed", "autocast"});
  keywords.Ignore({"training", "mask", "name"});
}

int64_t LayerCall::spatial_rank() const { return class_name_.at(class_name_.find_first_of("123")) - '0'; }

const Json& LayerCall::Argument(size_t position, std::string_view keyword) {
  positions_read_ = std::max(positions_read_, position + 1);
  return position < arguments_.args.size() ? arguments_.args[position] : keywords.Get(keyword);
}

Flows LayerCall::inputs() { return FlowsIn(Argument(0, keywords.Has("sequences") ? "sequences" : "inputs")); }

Flow LayerCall::input() {
  const Flows flows = inputs();
  if (flows.size() != 1) Refuse(Invalid("it takes one tensor, but gets ", flows.size()));
  return flows[0];
}

Value LayerCall::x(int64_t rank) {
  const Value value = ToFloat(input().value);
  if (rank != 0 && value.rank() != rank)
    Refuse(Invalid("its input has the shape ", ShapeText(value.shape()), ", but must have ", rank, " axes"));
  return value;
}

Value LayerCall::mask() {
  const Flows given = FlowsIn(keywords.Get("mask"));
  return given.empty() ? inputs().at(0).mask : Cast(given[0].value, DType::kBool);
}

int64_t LayerCall::Extent(Value x, int64_t axis) {
  const Dim extent = DimOf(x, axis);
  if (!extent.known())
    Refuse(Invalid("axis ", axis, " of its input ", ShapeText(x.shape()), " must have a fixed length"));
  return extent.number();
}

Value LayerCall::Weight(const std::string& role, const Shape& shape, const WeightOptions& options) {
  if (!IsStatic(shape)) Refuse(Invalid("its weight '", role, "' would have the shape ", ShapeText(shape)));
  // The regularizer of "recurrent_kernel" is "recurrent_regularizer".
  const std::string setting = role.ends_with("_kernel") ? role.substr(0, role.size() - 7) : role;
  const std::string scope = options.scope.empty() ? "" : options.scope + "/";
  std::vector<int> order = place_.order;
  order.push_back(weights_++);
  tracer_.has_trained_weights |= place_.trainable && !options.is_statistic;
  return tracer_.hooks().weight({.name = absl::StrCat(place_.path, options.attribute == "cell" ? "" : scope, role),
                                 .keras_path = absl::StrCat(place_.scope, scope, role),
                                 .layer = name_,
                                 .sublayer = place_.attribute + options.attribute,
                                 .order = order,
                                 .shape = shape,
                                 .trainable = place_.trainable && !options.is_statistic,
                                 .regularizer = config.Get(setting + "_regularizer"),
                                 .constraint = config.Get(setting + "_constraint")});
}

Value LayerCall::Latest(const std::string& role, Value stored) const {
  const auto moved = tracer_.statistics.find(place_.path + role);
  return moved == tracer_.statistics.end() ? stored : moved->second;
}

Value LayerCall::Lookup(const std::string& role, Value table, Value ids) {
  // Keras 3 counts a negative id from the end. Keras 2 fails, and sent past the end it fails in the served model too.
  const int64_t count = Extent(table, 0);
  RequireInRange(ids, {"an id", count, /*counts_from_end=*/dialect().keras3()}, network(), run());
  const auto end = static_cast<double>(count);
  const Value checked = Where(Less(ids, 0), dialect().keras3() ? Operand(ids + end) : Operand(end), ids);
  const Value rows = Emit("Gather", {table, checked});
  std::vector<Network::Lookup>& earlier = tracer_.lookups[place_.path + role];
  // Two lookups of the same ids each have their own gradient.
  const bool repeated =
      std::ranges::any_of(earlier, [&](const Network::Lookup& lookup) { return lookup.rows.Is(rows); });
  const Value own_rows = repeated ? Emit("Gather", {table, builder().Distinct(checked)}) : rows;
  return earlier.emplace_back(checked, own_rows).rows;
}

void LayerCall::PenalizeActivity(Value penalty, Value activity) {
  const bool per_sample = dialect().keras3() ? dialect().AtLeast(3, 14) : !dialect().standalone();
  AddLoss(per_sample ? penalty / ScalarOf(builder(), DimOf(activity, 0), DType::kFloat32) : penalty);
}

Flows LayerCall::CallInner(const Json& layer, int position, const std::string& attribute, Arguments arguments) {
  Place inner = place_;
  inner.order.push_back(position);
  inner.path += LayerName(layer) + "/";
  inner.scope += LayerName(layer) + "/";
  inner.attribute += attribute + "/";
  Flows outputs = tracer_.Call(layer, inner, std::move(arguments), training);
  builder().SetPrefix(place_.path);
  return outputs;
}

void LayerCall::Finish() {
  // A weight that is switched off leaves these unread.
  config.Ignore({"bias_regularizer", "bias_constraint", "beta_regularizer", "beta_constraint", "gamma_regularizer",
                 "gamma_constraint"});
  config.Finish();
  keywords.Finish();
  for (size_t position = positions_read_; position < arguments_.args.size(); ++position) {
    if (!arguments_.args[position].is_null())
      Refuse(Unsupported("argument ", position + 1, " of its call is unknown to us."));
  }
}

const std::vector<LayerEntry>& Layers() {
  static const std::vector<LayerEntry> all = [] {
    std::vector<LayerEntry> layers;
    for (const auto table : {CoreLayers, ActivationLayers, ConvolutionLayers, ReshapingLayers, NormalizationLayers,
                             MergingLayers, NoiseLayers, RecurrentLayers, AttentionLayers, ImageLayers}) {
      std::ranges::copy(table(), std::back_inserter(layers));
    }
    std::ranges::sort(layers, {}, &LayerEntry::name);
    return layers;
  }();
  return all;
}

const LayerEntry& FindLayer(const Json& layer, const Dialect& dialect) {
  const std::string name = TextMember(layer, "class_name");
  // An HDF5 file has no modules, but only a layer can be trainable.
  const bool is_operation =
      dialect.keras3() && (layer.contains("module") ? TextMember(layer, "module").find(".ops") != std::string::npos
                                                    : !Member(layer, "config").contains("trainable"));
  const LayerEntry* entry = IsBuiltIn(layer) ? FindEntry(is_operation ? Operations() : Layers(), name) : nullptr;
  if (!entry && IsBuiltIn(layer) && is_operation && !layer.contains("module")) entry = FindEntry(Layers(), name);
  if (name == "Lambda") Refuse(Unsupported("it holds Python code, which is never run."));
  if (!entry)
    Refuse(Unsupported(
        "it is a custom layer, or one that is not supported (docs/support.md lists the supported layers)."));
  return *entry;
}

bool ChannelsFirst(LayerCall& call) {
  return call.config.Choice("data_format", {"channels_last", "channels_first"}) == "channels_first";
}
Value ToChannelsFirst(LayerCall& call, Value x) { return ChannelsFirst(call) ? x : MoveAxis(x, -1, 1); }
Value FromChannelsFirst(LayerCall& call, Value x) { return ChannelsFirst(call) ? x : MoveAxis(x, 1, -1); }

}  // namespace onnx_resume::keras
