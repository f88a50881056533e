#include "converters/keras/model/sharing.h"

#include <set>

#include "base/refusal.h"
#include "converters/keras/model/network.h"

namespace onnx_resume::keras {
namespace {

// Returns whether any layer is repeated.
bool MarkEqualLayersShared(Json& model, std::set<std::string>& seen) {
  bool repeated = false;
  for (Json& layer : model["config"].is_array() ? model["config"] : model["config"]["layers"]) {
    if (IsModel(layer)) {
      repeated |= MarkEqualLayersShared(layer, seen);
    } else if (TextMember(layer, "class_name") != "InputLayer") {
      const Json identity = {TextMember(layer, "class_name"), LayerName(layer),
                             Member(Member(layer, "config"), "trainable")};
      layer["shared_object_id"] = DumpJson(identity);
      repeated |= !seen.insert(layer["shared_object_id"]).second;
    }
  }
  return repeated;
}

}  // namespace

bool FindUnmarkedSharing(std::vector<WeightBlock> blocks, const Dialect& dialect, Json& model,
                         std::vector<WeightSpec>& specs) {
  Json marked = model;
  std::set<std::string> seen;
  if (!MarkEqualLayersShared(marked, seen)) return false;
  DropRepeats(blocks, 0);
  const auto shared = Attempt([&] { return DiscoverWeights(Untangle(marked), dialect); });
  if (!shared.ok() || shared->size() == specs.size() || shared->size() != AllWeights(blocks).size()) return false;
  model = std::move(marked);
  specs = *shared;
  return true;
}

}  // namespace onnx_resume::keras
