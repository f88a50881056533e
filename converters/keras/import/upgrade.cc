#include "converters/keras/import/upgrade.h"

#include <absl/strings/strip.h>

#include <algorithm>
#include <map>

#include "base/refusal.h"
#include "converters/keras/layers/operations.h"
#include "converters/keras/losses/losses.h"
#include "converters/keras/model/functional.h"

namespace onnx_resume::keras {
namespace {

[[noreturn]] void RefuseMissing(std::string_view what) {
  Refuse(Unsupported("Keras 3 has nothing like ", what,
                     ". Build the model in Keras 3, and fill it with onnx_resume.load(path).to_keras(model)."));
}

void SetModule(Json& object, std::string_view module) {
  object["module"] = module;
  object["registered_name"] = nullptr;
}

// Keras 2's layers accepted, and wrote, settings that they had no use for.
void DropOldSettings(const std::string& type, Json& config) {
  for (const char* key : {"time_major", "implementation", "input_length", "ragged", "renorm", "renorm_clipping",
                          "renorm_momentum", "virtual_batch_size", "query_shape", "key_shape", "value_shape",
                          "enable_caching_device", "shared_object_id", "softmax_robust_masking", "robust_masking"}) {
    config.erase(key);
  }
  const bool split_kernel = type.starts_with("Depthwise") || type.starts_with("Separable");
  if (split_kernel || type.ends_with("Transpose")) config.erase("groups");
  for (const char* key : {"kernel_regularizer", "kernel_constraint"}) {
    if (split_kernel) config.erase(key);
  }
  if (type.ends_with("Transpose") && Member(config, "output_padding").is_null()) config.erase("output_padding");
  if (type.starts_with("SpatialDropout")) config.erase("noise_shape");
  if (type.find("Pooling1D") != std::string::npos && Member(config, "data_format").is_null())
    config.erase("data_format");
}

void Rename(Json& config, const char* from, const char* to) {
  if (!config.contains(from)) return;
  config[to] = Json(config[from]);
  config.erase(from);
}

class Upgrader {
 public:
  explicit Upgrader(const Dialect& source) : source_(source) {}

  Json Layer(Json layer) const {
    if (IsModel(layer)) return Model(layer);
    std::string type = TextMember(layer, "class_name");
    Json& config = layer["config"];
    if (type == "TFOpLambda") return Operation(layer);
    if (type == "SlicingOpLambda" || type == "AddLoss" || type == "AddMetric" || type == "ThresholdedReLU")
      RefuseMissing("the layer " + type);
    if (source_.keras3() && (layer.contains("module") || (!config.contains("trainable") && type != "InputLayer")))
      return layer.contains("module") ? layer : PlacedOperation(layer);
    if (!source_.keras3()) FromKeras2(type, config);
    Json kept = Json::object();
    for (const auto& [key, value] : config.items()) {
      if (!key.ends_with("_initializer")) kept[key] = Setting(key, value);
    }
    layer["config"] = kept;
    layer["class_name"] = absl::StripSuffix(type, "V1");
    layer.erase("build_config");
    SetModule(layer, "keras.layers");
    return layer;
  }

 private:
  void FromKeras2(const std::string& type, Json& config) const {
    if (type == "InputLayer") Rename(config, "batch_input_shape", "batch_shape");
    if (type == "LeakyReLU") Rename(config, "alpha", "negative_slope");
    if (type == "GRU") config.emplace("reset_after", !source_.standalone());
    if (type.starts_with("BatchNormalization") && Member(config, "axis").is_array()) {
      if (config["axis"].size() != 1) RefuseMissing("batch normalization over several axes");
      config["axis"] = Json(config["axis"][0]);
    }
    config.erase("batch_input_shape");
    DropOldSettings(type, config);
  }

  Json Setting(const std::string& key, Json value) const {
    if (key.ends_with("activation") && value.is_string()) {
      if (value == "hard_sigmoid" && !source_.keras3())
        return {{"module", "builtins"},
                {"class_name", "function"},
                {"config", kOldHardSigmoid},
                {"registered_name", "function"}};
      return absl::StripSuffix(value.get<std::string>(), "_v2");
    }
    if (!value.is_object() || !value.contains("class_name") || TextMember(value, "class_name").starts_with("__"))
      return value;
    if (key == "dtype") return Member(Member(value, "config"), "name");
    if (key.ends_with("_regularizer") || key.ends_with("_constraint")) {
      SetModule(value, key.ends_with("_regularizer") ? "keras.regularizers" : "keras.constraints");
      return value;
    }
    return Member(value, "config").is_object() ? Layer(value) : Member(value, "config");
  }

  static Json PlacedOperation(Json layer) {
    static const std::set<std::string> in_nn = {"Gelu",    "LogSoftmax", "Relu",    "Relu6",
                                                "Sigmoid", "Silu",       "Softmax", "Softplus"};
    static const std::set<std::string> in_core = {"Cast", "ConvertToTensor", "StopGradient"};
    const std::string type = TextMember(layer, "class_name");
    layer["module"] = in_nn.contains(type)     ? "keras.src.ops.nn"
                      : in_core.contains(type) ? "keras.src.ops.core"
                                               : "keras.src.ops.numpy";
    layer["registered_name"] = type;
    return layer;
  }

  // The tensors become arguments, and the rest of the call becomes the config.
  static Json Operation(Json layer) {
    const std::string function = TextMember(layer["config"], "function");
    const std::string type(OperationOfFunction(function).name);
    static const std::set<std::string> other_arguments = {"BroadcastTo",       "Cast",      "Clip", "Reshape",
                                                          "SquaredDifference", "Transpose", "Where"};
    if (other_arguments.contains(type) || layer["inbound_nodes"].size() != 1)
      RefuseMissing("this use of tf." + function);
    Json& node = layer["inbound_nodes"][0];
    Json config = {{"name", LayerName(layer)}};
    for (const auto& [key, value] : node["kwargs"].items()) {
      if (key == "y" || key == "b") {
        node["args"].push_back(value);
      } else if (key != "name" && !value.is_null() && value != false) {
        config[key] = value;
      }
    }
    node["kwargs"] = Json::object();
    layer.update({{"class_name", type}, {"config", config}});
    return PlacedOperation(layer);
  }

  // Keras 2 writes a tensor as [layer, call, output], and may add the call's keyword arguments.
  Json Tensors(const Json& model, const Json& json, Json& kwargs) const {
    if (!IsReference(json)) {
      Json converted = json;
      if (json.is_structured())
        std::ranges::transform(json, converted.begin(), [&](const Json& item) { return Tensors(model, item, kwargs); });
      return converted;
    }
    if (json.size() == 4 && json[3].is_object()) kwargs = Tensors(model, json[3], kwargs);
    if (json[0] == "_CONSTANT_VALUE") return json[2];
    const int64_t call =
        json[1].get<int64_t>() - FirstCall(model, IndexOfLayer(model, json[0]), source_, /*as_output=*/false);
    return {{"class_name", "__keras_tensor__"},
            {"config", {{"shape", Json::array()}, {"dtype", "float32"}, {"keras_history", {json[0], call, json[2]}}}}};
  }

  // Keras 3 counts the calls of a nested functional model from 1 here, and nowhere else.
  Json Outputs(const Json& model, Json json) const {
    if (IsReference(json)) {
      const size_t layer = IndexOfLayer(model, json[0]);
      const bool functional =
          IsModel(LayersOf(model)[layer]) && TextMember(LayersOf(model)[layer], "class_name") != "Sequential";
      return {json[0], json[1].get<int64_t>() - FirstCall(model, layer, source_, /*as_output=*/true) + functional,
              json[2]};
    }
    for (Json& item : json) item = Outputs(model, item);
    return json.is_array() && json.size() == 1 ? json[0] : json;
  }

  Json Model(const Json& model) const {
    const bool sequential = TextMember(model, "class_name") == "Sequential";
    Json result = model;
    if (model["config"].is_array()) result["config"] = {{"name", "sequential"}};
    Json layers = Json::array();
    for (Json layer : LayersOf(model)) {
      const Json shape = Member(layer["config"], "batch_input_shape");
      if (sequential && layers.empty() && TextMember(layer, "class_name") != "InputLayer" && shape.is_array()) {
        const Json dtype =
            TextMember(layer, "class_name") == "Embedding" ? Json("float32") : Member(layer["config"], "dtype");
        layers.push_back(Layer({{"class_name", "InputLayer"},
                                {"config", {{"batch_input_shape", shape}, {"dtype", dtype}, {"name", "input"}}}}));
      }
      for (size_t i = 0; !sequential && !source_.keras3() && i < layer["inbound_nodes"].size(); ++i) {
        Json& node = layer["inbound_nodes"][i];
        Json kwargs = Json::object();
        const Json first = Tensors(model, node, kwargs);
        const bool wrapped = first.is_array() && first.size() == 1 && !IsReference(node);
        node = {{"args", Json::array({wrapped ? first[0] : first})}, {"kwargs", kwargs}};
      }
      layers.push_back(Layer(std::move(layer)));
    }
    Json& config = result["config"];
    config["layers"] = layers;
    if (!sequential && !source_.keras3()) {
      config["output_layers"] = Outputs(model, config["output_layers"]);
      if (const Json inputs = config["input_layers"]; inputs.is_array() && inputs.size() == 1)
        config["input_layers"] = inputs[0];
    }
    if (config.contains("dtype")) config["dtype"] = Setting("dtype", config["dtype"]);
    for (const char* key : {"build_config", "compile_config", "keras_version", "backend"}) result.erase(key);
    // From Keras 3.16 on, nothing else builds a Sequential model before its weights are loaded.
    if (const Json shape = InputShape(result); sequential && shape.is_array())
      result["build_config"] = {{"input_shape", shape}};
    result.update({{"module", sequential ? "keras" : "keras.src.models.functional"},
                   {"class_name", sequential ? "Sequential" : "Functional"},
                   {"registered_name", sequential ? Json() : Json("Functional")}});
    return result;
  }

  const Dialect& source_;
};

// Keras 2 lets a model's `trainable` overrule its layers', and Keras 3 goes by each layer's own.
void SpreadFreezing(Json& json, bool frozen) {
  if (!json.is_structured()) return;
  const bool is_layer = json.is_object() && json.contains("trainable");
  if (is_layer && frozen) json["trainable"] = false;
  for (Json& child : json) SpreadFreezing(child, frozen || (is_layer && json["trainable"] == false));
}

}  // namespace

Json Upgraded(const Json& model, const Dialect& source) {
  Json given = source.keras3() ? model : Untangle(model);
  if (!source.keras3()) SpreadFreezing(given, false);
  return Upgrader(source).Layer(given);
}

Json ObjectiveFor(const Run& run) {
  Json loss = run.source.loss;
  if (loss == "cross_entropy")
    loss = {{"class_name", "SparseCategoricalCrossentropy"},
            {"config", {{"from_logits", true}, {"ignore_class", -100}}}};
  if (loss == "binary_cross_entropy_with_logits")
    loss = {{"class_name", "BinaryCrossentropy"}, {"config", {{"from_logits", true}}}};
  const auto upgraded = Attempt([&] { return UpgradedLoss(loss); });
  return upgraded.ok() && !loss.is_null() ? Json{{"loss", *upgraded}, {"loss_weights", run.source.loss_weights}}
                                          : Json();
}

Json UpgradedLoss(const Json& loss) {
  if (loss.is_null()) return loss;
  Json result = loss;
  if (loss.is_structured() && !loss.contains("class_name")) {
    for (Json& item : result) item = UpgradedLoss(item);
    return result;
  }
  const Json& settings = Member(loss, "config");
  Config config(settings.is_object() ? settings : Json());
  result = {{"class_name", FindLoss(loss, config).name}, {"config", settings.is_object() ? settings : Json::object()}};
  SetModule(result, "keras.losses");
  result["config"].erase("fn");
  if (Member(result["config"], "reduction") == "auto") result["config"].erase("reduction");
  return result;
}

}  // namespace onnx_resume::keras
