// Both ways in which Keras uses HDF5: the older one with named lists, and the tree of `vars` inside a .keras archive.
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <algorithm>

#include "base/refusal.h"
#include "converters/containers/hdf5.h"
#include "converters/keras/formats/readers.h"

namespace onnx_resume::keras {
namespace {

// A long list is split into attributes with a number after the name.
std::vector<std::string> ListAttribute(const Hdf5Node& node, const std::string& name) {
  if (node.attributes.contains(name)) return node.attributes.at(name);
  std::vector<std::string> all;
  for (int part = 0; node.attributes.contains(absl::StrCat(name, part)); ++part) {
    std::ranges::copy(node.attributes.at(absl::StrCat(name, part)), std::back_inserter(all));
  }
  return all;
}

Tensor TensorAt(const Hdf5Node& group, const std::string& path) {
  const Hdf5Node* node = group.Find(path);
  if (!node || !node->tensor)
    Refuse(
        Corrupt("the tensor '", path, "' of '", group.name, "' is missing or holds no numbers. Save the model again."));
  return *node->tensor;
}

std::vector<StoredVariable> NamedVariables(const Hdf5Node& group) {
  std::vector<StoredVariable> variables;
  for (const std::string& name : ListAttribute(group, "weight_names"))
    variables.push_back({name, TensorAt(group, name)});
  return variables;
}

Json JsonAttribute(const Hdf5Node& node, const std::string& name) {
  return node.Text(name).empty() ? Json() : At(name, [&] { return ParseJson(node.Text(name)); });
}

Checkpoint ReadNamedLists(const Hdf5Node& root, const Hdf5Node& weights) {
  Checkpoint checkpoint{.format = "Keras HDF5", .model_config = JsonAttribute(root, "model_config")};
  checkpoint.TakeVersion(root.Text("keras_version"), root.Text("backend"));
  checkpoint.TakeTrainingConfig(JsonAttribute(root, "training_config"));
  std::vector<std::string> layers = ListAttribute(weights, "layer_names");
  if (weights.Find("top_level_model_weights")) layers.insert(layers.begin(), "top_level_model_weights");
  for (const std::string& name : layers) {
    const Hdf5Node* group = weights.Find(name);
    if (!group) Refuse(Corrupt("the weights of the layer '", name, "' are missing. Save the model again."));
    checkpoint.model.children.push_back({name, name, NamedVariables(*group)});
  }
  if (const Hdf5Node* optimizer = root.Find("optimizer_weights"))
    checkpoint.optimizers.push_back({.variables = NamedVariables(*optimizer)});
  return checkpoint;
}

void ReadTree(const Hdf5Node& group, StoredObject& object) {
  for (const Hdf5Node& child : group.children) {
    if (child.name == "vars") {
      object.name = child.Text("name");
      for (size_t i = 0; i < child.children.size(); ++i)
        object.variables.push_back({"", TensorAt(child, absl::StrCat(i))});
      continue;
    }
    // On Windows, some versions join the keys with backslashes.
    StoredObject* parent = &object;
    for (const std::string_view key : absl::StrSplit(child.name, '\\')) {
      const auto known = std::ranges::find(parent->children, key, &StoredObject::key);
      parent = known == parent->children.end() ? &parent->children.emplace_back(std::string(key)) : &*known;
    }
    ReadTree(child, *parent);
  }
}

void TakeTree(const Hdf5Node& root, Checkpoint& checkpoint) {
  checkpoint.layout = Checkpoint::Layout::kByClass;
  ReadTree(root, checkpoint.model);
  if (const StoredObject* optimizer = checkpoint.model.Child("optimizer"); optimizer && !optimizer->variables.empty()) {
    checkpoint.optimizers.push_back(
        {.variables = optimizer->variables, .wraps_inner_optimizer = optimizer->Child("inner_optimizer") != nullptr});
  }
  std::erase_if(checkpoint.model.children, [](const StoredObject& child) {
    return child.key == "optimizer" || child.key.find("metrics") != std::string::npos || child.key == "_loss_tracker" ||
           child.key == "_compile_loss";
  });
}

}  // namespace

bool IsHdf5(const Input& input) { return LooksLikeHdf5(input.bytes.view()); }

Checkpoint ReadHdf5File(const Input& input) {
  const Hdf5Node root = ReadHdf5(input.bytes);
  if (const Hdf5Node* weights = root.Find("model_weights")) return ReadNamedLists(root, *weights);
  if (!ListAttribute(root, "layer_names").empty()) return ReadNamedLists(root, root);
  if (!root.Find("vars") && !root.Find("layers"))
    Refuse(Invalid("this HDF5 file holds no Keras model. Give a file from model.save."));
  Checkpoint checkpoint{.format = "Keras weights"};
  TakeTree(root, checkpoint);
  return checkpoint;
}

bool IsKerasMember(std::string_view name) {
  name.remove_prefix(name.find_last_of("/\\") + 1);
  return name == "config.json" || name == "metadata.json" || name == "model.weights.h5";
}

Checkpoint ReadKerasMembers(const Members& members) {
  // Zipping an unzipped archive again puts its members in a folder.
  const auto member = [&](std::string_view name) {
    const Bytes* found = nullptr;
    for (const auto& [path, bytes] : members) {
      if (!path.ends_with(name)) continue;
      if (found) Refuse(Invalid("the archive holds ", name, " more than once. Give one model's .keras file."));
      found = &bytes;
    }
    if (!found)
      Refuse(Invalid("the archive has no ", name, ", so it is not a Keras model. Give a file from model.save."));
    return *found;
  };
  const auto json = [&](std::string_view name) { return At(name, [&] { return ParseJson(member(name).view()); }); };
  Checkpoint checkpoint{.format = "Keras zip", .model_config = json("config.json")};
  checkpoint.TakeVersion(TextMember(json("metadata.json"), "keras_version"), "");
  checkpoint.TakeTrainingConfig(Member(checkpoint.model_config, "compile_config"));
  TakeTree(ReadHdf5(member("model.weights.h5")), checkpoint);
  return checkpoint;
}

}  // namespace onnx_resume::keras
