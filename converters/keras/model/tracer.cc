#include "converters/keras/model/tracer.h"

#include <algorithm>

#include "converters/keras/layers/layer_call.h"
#include "converters/keras/model/functional.h"
#include "converters/keras/model/regularizers.h"

namespace onnx_resume::keras {
namespace {

bool IsSequential(const Json& model) { return TextMember(model, "class_name") == "Sequential"; }

std::string SharedId(const Json& layer) {
  const Json& id = layer.contains("shared_object_id") ? layer["shared_object_id"]
                                                      : Member(Member(layer, "config"), "shared_object_id");
  return id.is_null() ? "" : DumpJson(id);
}

// "float32", or a policy such as "mixed_float16".
std::string PolicyName(const Json& dtype) {
  return dtype.is_string() ? dtype.get<std::string>() : TextMember(Member(dtype, "config"), "name");
}

void CheckModelSettings(const Json& model) {
  Config config(model["config"]);
  config.Ignore({"name", "trainable", "dtype", "layers", "input_layers", "output_layers", "build_input_shape",
                 "shared_object_id"});
  At("the model '" + LayerName(model) + "'", [&] { config.Finish(); });
}

// The first layer of an old Sequential model has the input's shape, and one that was never given a shape has it
// from its first call.
Json ShapeAt(const Json& layer, const Json& model) {
  const Json& config = Member(layer, "config");
  for (const Json* shape : {&Member(config, "batch_shape"), &Member(config, "batch_input_shape"),
                            &Member(Member(model, "config"), "build_input_shape")}) {
    if (Json plain = Untangle(*shape); plain.is_array()) return plain;
  }
  return IsModel(layer) ? InputShape(layer) : Json();
}

Flow DeclareInput(GraphBuilder& builder, const Json& layer, const Json& model) {
  const bool is_input = TextMember(layer, "class_name") == "InputLayer";
  Config config(is_input ? Member(layer, "config") : Json());
  config.RequireOff({"sparse", "ragged", "optional"});
  const std::string type_name = config.Text("dtype", "float32");
  const DType dtype = DTypeFromName(type_name);
  if (dtype == DType::kUnknown)
    Refuse(Unsupported("the input '", LayerName(layer), "' is of the type ", type_name, ", not a number."));

  const Json extents = ShapeAt(layer, model);
  if (extents.is_null())
    Refuse(Invalid("the model's config does not give the shape of its input. Begin the model with an Input layer."));

  ValueInfo info{builder.UniqueName(is_input ? LayerName(layer) : "input"), {IsFloat(dtype) ? DType::kFloat32 : dtype}};
  Shape& shape = info.type.shape.emplace();
  for (const Json& extent : extents) {
    info.axis_names.push_back(shape.empty() ? "batch" : absl::StrCat(info.name, "_axis", shape.size()));
    shape.push_back(shape.empty() || extent.is_null() ? -1 : extent.get<int64_t>());
  }
  return {builder.Leaf(info)};
}

}  // namespace

Json Arguments::Refer(const Flow& flow) {
  flows.push_back(flow);
  return {{"__flow__", flows.size() - 1}};
}

Flows Arguments::FlowsIn(const Json& nested) const {
  if (nested.is_object() && nested.contains("__flow__")) return {flows.at(nested["__flow__"].get<size_t>())};
  Flows found;
  for (const auto& [key, item] : InKerasOrder(nested)) std::ranges::copy(FlowsIn(*item), std::back_inserter(found));
  return found;
}

bool IsModel(const Json& layer) {
  const std::string name = TextMember(layer, "class_name");
  return IsBuiltIn(layer) && (name == "Sequential" || name == "Functional" || name == "Model") &&
         LayersOf(layer).is_array();
}

const Json& LayersOf(const Json& model) {
  const Json& config = Member(model, "config");
  return config.is_array() ? config : Member(config, "layers");
}

Json InputShape(const Json& model) { return LayersOf(model).empty() ? Json() : ShapeAt(LayersOf(model)[0], model); }

std::string LayerName(const Json& layer) {
  return layer.contains("name") ? TextMember(layer, "name") : TextMember(Member(layer, "config"), "name");
}

Place PlaceOfLayer(const Json& model, const Place& model_place, size_t index) {
  Place place = model_place;
  const std::string name = LayerName(LayersOf(model)[index]) + "/";
  place.order.push_back(static_cast<int>(index));
  place.path += name;
  place.scope = (IsSequential(model) ? model_place.scope : "") + name;
  place.attribute.clear();
  return place;
}

Tracer::Tracer(const Json& model, Dialect dialect, Network& network, Hooks hooks)
    : model_(model), dialect_(std::move(dialect)), network_(&network), hooks_(std::move(hooks)) {
  if (!IsModel(model)) {
    Refuse(Unsupported("the model is of the class '", TextMember(model, "class_name"),
                       "', whose code is not in the file."));
  }
  FindSharedLayers(model, {.scope = LayerName(model) + "/"});
}

void Tracer::FindSharedLayers(const Json& model, const Place& place) {
  for (size_t i = 0; i < LayersOf(model).size(); ++i) {
    const Json& layer = LayersOf(model)[i];
    if (!SharedId(layer).empty()) first_place_of_shared_.emplace(SharedId(layer), PlaceOfLayer(model, place, i));
    if (IsModel(layer)) FindSharedLayers(layer, PlaceOfLayer(model, place, i));
  }
}

Flows Tracer::DeclareInputs() {
  if (IsSequential(model_)) return {DeclareInput(network_->builder, LayersOf(model_).at(0), model_)};
  Flows inputs;
  for (const Endpoint& input : Endpoints(model_, "input_layers")) {
    inputs.push_back(DeclareInput(network_->builder, LayersOf(model_)[input.layer], model_));
  }
  return inputs;
}

Flows Tracer::Run(const Flows& inputs, bool training) {
  Arguments arguments;
  Json list = Json::array();
  for (const Flow& input : inputs) list.push_back(arguments.Refer(input));
  arguments.args.push_back(std::move(list));
  return Call(model_, {.scope = LayerName(model_) + "/"}, std::move(arguments), training);
}

Flows Tracer::Call(const Json& layer, Place place, Arguments arguments, bool training) {
  // Keras 3 goes by each layer's own `trainable`, and up to 3.15 overrules a call's own `training`.
  const bool overrules = dialect_.keras3() && !dialect_.AtLeast(3, 16);
  const bool trainable =
      (place.trainable || dialect_.keras3()) && Member(Member(layer, "config"), "trainable") != false;
  if (const Json& forced = Member(arguments.kwargs, "training"); forced.is_boolean() && !overrules) training = forced;
  if (const auto shared = first_place_of_shared_.find(SharedId(layer)); shared != first_place_of_shared_.end())
    place = shared->second;
  place.trainable = trainable;
  if (!IsModel(layer)) {
    return At(absl::StrCat("the layer '", LayerName(layer), "' (", TextMember(layer, "class_name"), ")"),
              [&] { return CallLayer(layer, place, std::move(arguments), training); });
  }
  if (layer["config"].is_object()) CheckModelSettings(layer);
  Flows inputs = arguments.FlowsIn(arguments.args.empty() ? Member(arguments.kwargs, "inputs") : arguments.args[0]);
  if (const Flows masks = arguments.FlowsIn(Member(arguments.kwargs, "mask")); masks.size() == inputs.size()) {
    for (size_t i = 0; i < masks.size(); ++i) inputs[i].mask = masks[i].value;
  }
  return IsSequential(layer) ? CallSequential(layer, place, inputs, training)
                             : CallFunctional(*this, layer, place, inputs, training);
}

Flows Tracer::CallSequential(const Json& model, const Place& place, Flows flows, bool training) {
  for (size_t i = 0; i < LayersOf(model).size(); ++i) {
    if (TextMember(LayersOf(model)[i], "class_name") == "InputLayer") continue;
    if (flows.size() != 1) Refuse(Invalid("a layer of a Sequential model gets ", flows.size(), " tensors"));
    Arguments arguments;
    arguments.args.push_back(arguments.Refer(flows[0]));
    flows = Call(LayersOf(model)[i], PlaceOfLayer(model, place, i), std::move(arguments), training);
  }
  return flows;
}

Flows Tracer::CallLayer(const Json& layer, const Place& place, Arguments arguments, bool training) {
  const LayerEntry& entry = FindLayer(layer, dialect_);
  LayerCall call(*this, layer, place, std::move(arguments), training);
  if (const std::string policy = PolicyName(call.config.Get("dtype"));
      !policy.empty() && !policy.starts_with("int") && policy != "bool") {
    if (!IsFloat(DTypeFromName(policy.starts_with("mixed_") ? policy.substr(6) : policy))) {
      Refuse(Unsupported("it has the dtype policy '", policy, "', which cannot be resumed."));
    }
    policies.insert(policy);
  } else if (policy.find("_from_") != std::string::npos) {
    Refuse(Unsupported("it is quantized ('", policy, "'), which cannot be resumed."));
  }
  network_->builder.SetPrefix(place.path);
  Flows outputs = entry.build(call);
  if (entry.passes_mask) outputs.at(0).mask = call.mask();

  if (const Json& regularizer = call.config.Get("activity_regularizer"); !regularizer.is_null()) {
    for (const Flow& output : outputs) call.PenalizeActivity(Penalty(regularizer, output.value), output.value);
  }
  call.Finish();
  return outputs;
}

}  // namespace onnx_resume::keras
