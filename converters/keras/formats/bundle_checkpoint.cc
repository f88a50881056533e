// Finds the model and its optimizers in the object graph of a SavedModel or a tf.train.Checkpoint.
#include <absl/strings/str_join.h>

#include <algorithm>
#include <set>

#include "base/folder.h"
#include "base/refusal.h"
#include "converters/containers/bundle.h"
#include "converters/keras/formats/readers.h"

namespace onnx_resume::keras {
namespace {

namespace fs = std::filesystem;

constexpr int kMaxDepth = 200;

// Edges that only list again what other edges reach, or that lead to no weights.
bool IsBookkeeping(const std::string& edge) {
  static const std::set<std::string> edges = {
      "keras_api",    "variables", "trainable_variables", "non_trainable_variables",     "regularization_losses",
      "layers",       "metrics",   "layer_metrics",       "layer_regularization_losses", "signatures",
      "save_counter", "states",    "_random_generator"};
  return edges.contains(edge) || edge.starts_with("layer-");
}

class ObjectWalker {
 public:
  explicit ObjectWalker(std::vector<TrackedObject> objects) : objects_(std::move(objects)) {}

  void Fill(Checkpoint& checkpoint) && {
    checkpoint.layout = Checkpoint::Layout::kByPosition;
    checkpoint.slots_are_linked = true;
    const StoredObject root = Walk("", 0, 0);
    checkpoint.optimizers = std::move(optimizers_);
    if (root.Child("layer_with_weights-0") || checkpoint.format == "SavedModel") {
      checkpoint.model = root;
      return;
    }
    // The keys of a tf.train.Checkpoint are its user's choice.
    std::vector<std::string> models;
    for (const StoredObject& child : root.children) {
      if (child.Child("layer_with_weights-0")) models.push_back(child.key);
    }
    if (models.size() > 1) {
      Refuse(Unsupported("the checkpoint holds several models (", absl::StrJoin(models, ", "),
                         "). Save one model with its optimizer."));
    }
    checkpoint.model = models.empty() ? StoredObject{.key = "", .children = root.children} : *root.Child(models[0]);
  }

 private:
  std::optional<size_t> ChildOf(size_t id, std::string_view edge) const {
    for (const auto& [name, child] : objects_[id].children) {
      if (name == edge) return child;
    }
    return std::nullopt;
  }

  // Each object is taken where it is first met, as Keras lists a shared weight once.
  StoredObject Walk(const std::string& key, size_t id, int depth) {
    if (depth > kMaxDepth) Refuse(Invalid("the checkpoint's objects are nested more than ", kMaxDepth, " deep"));
    StoredObject stored{key};
    for (const auto& [edge, child] : objects_[id].children) {
      if (IsBookkeeping(edge) || !visited_.insert(child).second) continue;
      if (const TrackedObject& object = objects_[child]; object.value) {
        stored.variables.push_back({object.full_name + ":0", *object.value, child});
      } else if (ChildOf(child, "iter") || ChildOf(child, "_iterations")) {
        StoredOptimizer optimizer{.key = edge,
                                  .generation = ChildOf(child, "iter") ? Generation::kLegacy : Generation::kKeras2};
        GatherOptimizer(child, optimizer, depth);
        optimizers_.push_back(std::move(optimizer));
      } else {
        stored.children.push_back(Walk(edge, child, depth + 1));
      }
    }
    return stored;
  }

  // Takes in what hangs below too: a loss scale, and the inner optimizer of a wrapper.
  void GatherOptimizer(size_t id, StoredOptimizer& optimizer, int depth) {
    for (const auto& [variable, name, value] : objects_[id].slots) {
      if (const auto& tensor = objects_[value].value) optimizer.linked_slots[{variable, name}] = *tensor;
    }
    for (const auto& [edge, child] : objects_[id].children) {
      if (const auto& tensor = objects_[child].value) {
        if (tensor->shape().empty()) optimizer.scalars.emplace(edge, *tensor);
      } else if (edge == "_variables") {
        for (const auto& [position, item] : objects_[child].children) {
          if (const auto& value = objects_[item].value)
            optimizer.variables.push_back({objects_[item].full_name, *value});
        }
      } else if ((edge == "loss_scale" || edge.ends_with("optimizer")) && depth < kMaxDepth &&
                 visited_.insert(child).second) {
        GatherOptimizer(child, optimizer, depth + 1);
      }
    }
  }

  std::vector<TrackedObject> objects_;
  std::set<size_t> visited_ = {0};
  std::vector<StoredOptimizer> optimizers_;
};

fs::path SavedModelFolder(const fs::path& path) { return path.extension() == ".pb" ? path.parent_path() : path; }

}  // namespace

Checkpoint ReadSavedModel(const std::function<Bytes(const std::string&)>& open) {
  Checkpoint checkpoint{.format = "SavedModel"};
  const auto file = Attempt([&] { return open("keras_metadata.pb"); });
  const std::string text = file.ok() ? ReadKerasMetadata(*file) : ReadOldKerasMetadata(open("saved_model.pb"));
  // Without it, as after tf.saved_model.save, the user supplies the configs.
  if (file.ok() || !text.empty()) {
    const Json metadata = At(file.ok() ? "keras_metadata.pb" : "saved_model.pb", [&] { return ParseJson(text); });
    checkpoint.model_config = Untangle(Member(metadata, "model_config"));
    checkpoint.TakeVersion(TextMember(metadata, "keras_version"), "tensorflow");
    checkpoint.TakeTrainingConfig(Member(metadata, "training_config"));
  }
  ObjectWalker(ReadBundle([&](const std::string& suffix) {
    return open("variables/variables" + suffix);
  })).Fill(checkpoint);
  return checkpoint;
}

bool IsSavedModel(const Input& input) { return IsFile(SavedModelFolder(input.path) / "saved_model.pb"); }

Checkpoint ReadSavedModelFolder(const Input& input) {
  return ReadSavedModel([&](const std::string& name) { return Bytes::MapFile(SavedModelFolder(input.path) / name); });
}

bool IsTrainCheckpoint(const Input& input) { return BundlePrefix(input.path).has_value(); }

Checkpoint ReadTrainCheckpoint(const Input& input) {
  const std::string prefix = BundlePrefix(input.path).value_or("");
  const auto open = [&](const std::string& suffix) { return Bytes::MapFile(prefix + suffix); };
  Checkpoint checkpoint{.format = "tf.train.Checkpoint"};
  ObjectWalker(ReadBundle(open)).Fill(checkpoint);
  return checkpoint;
}

}  // namespace onnx_resume::keras
