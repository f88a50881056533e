#include "converters/keras/model/functional.h"

#include <algorithm>

#include "base/refusal.h"

namespace onnx_resume::keras {
namespace {

bool IsKeras3Tensor(const Json& json) { return TextMember(json, "class_name") == "__keras_tensor__"; }

void CollectEndpoints(const Json& model, const Json& nested, const std::string& key, std::vector<Endpoint>& found) {
  if (IsReference(nested)) return found.push_back({key, IndexOfLayer(model, nested[0]), nested[1], nested[2]});
  for (const auto& [inner, item] : InKerasOrder(nested)) {
    CollectEndpoints(model, *item, key.empty() || inner.empty() ? key + inner : absl::StrCat(key, "_", inner), found);
  }
}

void CollectCalls(const Json& json, const std::string& layer, std::set<int64_t>& calls) {
  if (IsReference(json) && json[0] == layer) calls.insert(json[1].get<int64_t>());
  if (!json.is_structured()) return;
  for (const Json& item : json) CollectCalls(item, layer, calls);
}

class FunctionalCall {
 public:
  FunctionalCall(Tracer& tracer, const Json& model, const Place& place, bool training)
      : tracer_(tracer), model_(model), layers_(LayersOf(model)), place_(place), training_(training) {
    for (size_t i = 0; i < layers_.size(); ++i) index_of_[LayerName(layers_[i])] = i;
  }

  Flows Run(const Flows& inputs) {
    const std::vector<Endpoint> entries = Endpoints(model_, "input_layers");
    if (entries.size() != inputs.size())
      Refuse(
          Invalid("the model '", LayerName(model_), "' takes ", entries.size(), " inputs, but gets ", inputs.size()));
    for (size_t i = 0; i < inputs.size(); ++i) {
      const DType declared = DTypeFromName(TextMember(Member(layers_[entries[i].layer], "config"), "dtype"));
      Flow input = inputs[i];
      if (declared != DType::kUnknown) input.value = Cast(input.value, IsFloat(declared) ? DType::kFloat32 : declared);
      results_[{entries[i].layer, 0}] = {input};
    }
    // Every call is made, since some add to the loss without leading to an output.
    for (size_t layer = 0; layer < layers_.size(); ++layer) {
      for (int64_t call = 0; call < CallCount(layer); ++call) Result(layer, call);
    }
    Flows outputs;
    for (const Endpoint& exit : Endpoints(model_, "output_layers")) {
      outputs.push_back(Output(exit.layer, exit.call - FirstCall(exit.layer, /*as_output=*/true), exit.output));
    }
    return outputs;
  }

 private:
  int64_t CallCount(size_t layer) const { return std::ssize(Member(layers_[layer], "inbound_nodes")); }

  int64_t FirstCall(size_t layer, bool as_output) const {
    return keras::FirstCall(model_, layer, tracer_.dialect(), as_output);
  }

  const Flows& Result(size_t layer, int64_t call) {
    const std::pair key(layer, call);
    if (results_.contains(key)) return results_[key];
    if (call < 0 || call >= CallCount(layer) || !started_.insert(key).second) {
      Refuse(Corrupt("the model's config refers to call ", call, " of the layer '", LayerName(layers_[layer]),
                     "', which cannot be made"));
    }
    const Json& node = layers_[layer]["inbound_nodes"][call];
    Arguments arguments;
    if (node.is_object() && node.contains("args") && node.contains("kwargs")) {
      arguments.args = Resolve(node["args"], arguments);
      arguments.kwargs = Resolve(node["kwargs"], arguments);
    } else {
      const Json first = Resolve(node, arguments);
      const bool wrapped = first.is_array() && first.size() == 1 && !IsReference(node);
      arguments.args.push_back(wrapped ? first[0] : first);
    }
    return results_[key] =
               tracer_.Call(layers_[layer], PlaceOfLayer(model_, place_, layer), std::move(arguments), training_);
  }

  const Flow& Output(size_t layer, int64_t call, size_t index) {
    const Flows& outputs = Result(layer, call);
    if (index >= outputs.size()) {
      Refuse(Corrupt("the model's config refers to output ", index, " of the layer '", LayerName(layers_[layer]),
                     "', which has ", outputs.size()));
    }
    return outputs[index];
  }

  Json Resolve(const Json& json, Arguments& arguments) {
    if (IsKeras3Tensor(json)) return Resolve(json.at("config").at("keras_history"), arguments);
    if (IsReference(json)) {
      if (json.size() == 4 && json[3].is_object()) arguments.kwargs = Resolve(json[3], arguments);
      if (json[0] == "_CONSTANT_VALUE") return json[2];
      const size_t layer = index_of_.contains(json[0]) ? index_of_[json[0]] : IndexOfLayer(model_, json[0]);
      return arguments.Refer(
          Output(layer, json[1].get<int64_t>() - FirstCall(layer, /*as_output=*/false), json[2].get<size_t>()));
    }
    Json resolved = json;
    if (json.is_structured()) {
      for (Json& item : resolved) item = Resolve(item, arguments);
    }
    return resolved;
  }

  Tracer& tracer_;
  const Json& model_;
  const Json& layers_;
  const Place& place_;
  bool training_;
  std::map<std::string, size_t> index_of_;
  std::map<std::pair<size_t, int64_t>, Flows> results_;
  std::set<std::pair<size_t, int64_t>> started_;
};

}  // namespace

bool IsReference(const Json& json) {
  return json.is_array() && (json.size() == 3 || json.size() == 4) && json[0].is_string() &&
         json[1].is_number_integer();
}

size_t IndexOfLayer(const Json& model, const Json& name) {
  const Json& layers = LayersOf(model);
  const auto found = std::ranges::find_if(layers, [&](const Json& layer) { return name == LayerName(layer); });
  if (found == layers.end())
    Refuse(Corrupt("the model's config refers to a layer ", DumpJson(name), " that it does not have"));
  return found - layers.begin();
}

int64_t FirstCall(const Json& model, size_t layer, const Dialect& dialect, bool as_output) {
  const Json& layers = LayersOf(model);
  const bool keras3 = dialect.keras3();
  if (!IsModel(layers[layer]) || (keras3 && !as_output)) return 0;
  std::set<int64_t> inner;
  std::set<int64_t> outer;
  for (const Json& other : layers) CollectCalls(Member(other, "inbound_nodes"), LayerName(layers[layer]), inner);
  CollectCalls(Member(Member(model, "config"), "output_layers"), LayerName(layers[layer]), outer);
  if (!keras3) return inner.contains(0) || outer.contains(0) ? 0 : 1;
  return TextMember(layers[layer], "class_name") == "Sequential" || outer.contains(0) ? 0 : 1;
}

std::vector<std::pair<std::string, const Json*>> InKerasOrder(const Json& nested) {
  std::vector<std::pair<std::string, const Json*>> items;
  if (!nested.is_structured()) return items;
  for (auto item = nested.begin(); item != nested.end(); ++item)
    items.emplace_back(nested.is_object() ? item.key() : "", &*item);
  std::ranges::stable_sort(items, {}, [](const auto& item) { return item.first; });
  return items;
}

std::vector<Endpoint> Endpoints(const Json& model, const char* side) {
  std::vector<Endpoint> found;
  CollectEndpoints(model, Member(Member(model, "config"), side), "", found);
  if (found.empty()) Refuse(Corrupt("the model's config has no ", side));
  return found;
}

Flows CallFunctional(Tracer& tracer, const Json& model, const Place& place, const Flows& inputs, bool training) {
  return FunctionalCall(tracer, model, place, training).Run(inputs);
}

}  // namespace onnx_resume::keras
