// What the Python package gathers of a compiled model.
#include "converters/keras/formats/readers.h"

namespace onnx_resume::keras {

Checkpoint ReadLive(const Input& input) {
  const Json& state = input.state;
  Checkpoint checkpoint{.format = "live Keras", .model_config = Member(state, "model_config")};
  checkpoint.TakeVersion(TextMember(state, "version"), TextMember(state, "backend"));
  checkpoint.TakeTrainingConfig(state);
  for (const Json& layer : state.at("layers")) {
    StoredObject& stored = checkpoint.model.children.emplace_back(TextMember(layer, "name"), TextMember(layer, "name"));
    for (const Json& weight : layer.at("weights")) {
      stored.variables.push_back({TextMember(weight, "name"), input.TensorAt(weight.at("tensor")),
                                  weight["tensor"].get<size_t>(), Member(weight, "decays") != false,
                                  Member(weight, "constraint")});
    }
  }
  if (state.contains("jaxpr") || state.contains("program")) checkpoint.traced = &input;
  checkpoint.asks_origins = Member(state, "asks_origins") == true;
  checkpoint.slots_are_linked = !checkpoint.dialect.keras3();
  for (const Json& given : state.at("optimizers")) {
    StoredOptimizer& optimizer = checkpoint.optimizers.emplace_back();
    for (const Json& index : Member(given, "variables")) optimizer.variables.push_back({"", input.TensorAt(index)});
    for (const auto& [name, index] : Member(given, "scalars").items()) optimizer.scalars[name] = input.TensorAt(index);
    for (const Json& slot : Member(given, "slots"))
      optimizer.linked_slots[{slot.at(0).get<size_t>(), slot.at(1).get<std::string>()}] = input.TensorAt(slot.at(2));
    if (checkpoint.slots_are_linked)
      optimizer.generation = given.contains("variables") ? Generation::kKeras2 : Generation::kLegacy;
  }
  return checkpoint;
}

}  // namespace onnx_resume::keras
