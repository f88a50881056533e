#include "onnx_ext/run/trained.h"

#include <algorithm>

#include "onnx_ext/graph/noise.h"

namespace onnx_resume {
namespace {

constexpr const char* kTrainedKey = "onnx_resume.trained";
constexpr const char* kWithoutDropout = "without dropout";

bool HasDropout(const Model& model) {
  return InitializersOf(model).contains(kNoiseActiveName) ||
         std::ranges::count(model.graph.nodes, "Dropout", &Node::op) > 0 ||
         std::ranges::count(model.training.at(0).algorithm.nodes, "Dropout", &Node::op) > 0;
}

}  // namespace

void MarkAsTrained(Model& model, bool with_dropout) {
  model.metadata[kTrainedKey] = with_dropout || !HasDropout(model) ? "as exported" : kWithoutDropout;
}

bool WasTrained(const std::map<std::string, std::string>& metadata) {
  return metadata.contains(kTrainedKey) || metadata.contains(kPositionKey);
}

bool TrainsWithDropout(const Model& model) {
  return !model.metadata.contains(kTrainedKey) || model.metadata.at(kTrainedKey) != kWithoutDropout;
}

}  // namespace onnx_resume
