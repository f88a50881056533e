#include "onnx_ext/run/checksums.h"

#include <absl/strings/str_join.h>

#include <bit>

#include "base/refusal.h"
#include "onnx_ext/expansion/standard_optimizers.h"
#include "onnx_ext/run/format_1.h"
#include "onnx_ext/run/manifest.h"

namespace onnx_resume {
namespace {

constexpr const char* kTensorsKey = "checksums";
constexpr const char* kPartsKey = "part_checksums";

std::string HexOf(uint64_t checksum) { return absl::StrCat(absl::Hex(checksum, absl::kZeroPad16)); }

// A checksum of what things mean, and not of the bytes that some writer chose for them.
// The file format depends on every item here, and on their order.
class Digest {
 public:
  std::string Hex() const { return HexOf(Xxh3()(bytes_)); }

  template <typename... Items>
  void Add(const Items&... items) {
    (Put(items), ...);
  }

 private:
  void Put(int64_t number) { bytes_.append(reinterpret_cast<const char*>(&number), sizeof(number)); }
  void Put(double number) { Put(std::bit_cast<int64_t>(number + 0)); }  // Adding 0 removes the sign of a zero.
  void Put(float number) { Put(static_cast<double>(number)); }
  void Put(DType dtype) { Put(static_cast<int64_t>(dtype)); }
  void Put(const std::string& text) {
    Put(std::ssize(text));
    bytes_ += text;
  }
  void Put(const std::ranges::sized_range auto& items) {
    Put(std::ssize(items));
    for (const auto& item : items) Put(item);
  }
  template <typename Key, typename Mapped>
  void Put(const std::pair<Key, Mapped>& entry) {
    Add(entry.first, entry.second);
  }

  void Put(const Tensor& tensor) { Add(tensor.dtype(), tensor.shape(), static_cast<int64_t>(tensor.Checksum())); }
  void Put(const NamedTensor& named) { Add(named.name, named.tensor); }
  void Put(const SerializedAttribute& attribute) { Put(attribute.bytes); }
  void Put(const Attribute& attribute) {
    std::visit([&](const auto& value) { Add(static_cast<int64_t>(attribute.index()), value); }, attribute);
  }
  void Put(const Subgraph& graph) {
    Add(graph->inputs, graph->initializers, graph->nodes);
    for (const ValueInfo& output : graph->outputs) Put(output.name);
  }
  void Put(const ValueInfo& input) {
    Add(input.name, input.type.dtype);
    if (input.type.dtype == DType::kUnknown) return;
    for (const int64_t extent : input.type.shape.value_or(Shape())) Put(std::max<int64_t>(extent, -1));
  }
  void Put(const Node& node) { Add(node.domain, node.op, node.inputs, node.outputs, node.attributes); }
  void Put(const Function& function) { Add(function.signature, function.opsets, function.nodes); }

  // Other programs write 1 for 1.0, and keys in any order.
  void Put(const Json& json) {
    if (json.is_number()) return Add(int64_t{0}, json.get<double>());
    if (!json.is_structured()) return Add(int64_t{1}, DumpJson(json));
    Add(int64_t{json.is_array() ? 2 : 3}, std::ssize(json));
    std::map<std::string, const Json*> members;
    for (const auto& [key, item] : json.items()) json.is_array() ? Put(item) : void(members[key] = &item);
    for (const auto& [key, member] : members) Add(key, *member);
  }

  std::string bytes_;
};

// The parts are those whose edits have different consequences.
Json PartChecksums(const Model& model, Json manifest) {
  Digest forward;
  Digest update;
  Digest settings;
  Digest rest;
  forward.Add(model.opsets, model.graph.inputs, model.graph.nodes);
  for (const ValueInfo& output : model.graph.outputs) forward.Add(output.name);
  for (const auto& [name, tensor] : InitializersOf(model)) forward.Add(name, tensor->dtype(), tensor->shape());
  for (const Training& training : model.training) {
    forward.Add(training.algorithm.inputs);
    bool in_update = model.graph.outputs.empty();
    for (const Node& node : training.algorithm.nodes) {
      in_update |= node.Is(kTrainingDomain, "Gradient");
      if (IsStandardOptimizer(node)) {
        update.Add(node.op, node.inputs, node.outputs);
        settings.Add(node.attributes);
      } else {
        (in_update ? update : forward).Add(node);
      }
    }
    for (const ValueInfo& output : training.algorithm.outputs) update.Add(output.name);
    update.Add(training.update_binding);
  }
  update.Add(model.functions);
  settings.Add(Member(manifest, "optimizers"));
  for (const char* key : {"optimizers", kTensorsKey, kPartsKey}) manifest.erase(key);
  rest.Add(manifest);
  for (const auto& entry : model.metadata) {
    if (entry.first.starts_with("onnx_resume.") && entry.first != kManifestKey) rest.Add(entry);
  }
  return {{"model", forward.Hex()}, {"update", update.Hex()}, {"settings", settings.Hex()}, {"manifest", rest.Hex()}};
}

Strings ChangedParts(const Model& model, const Json& manifest) {
  Strings changed;
  const Json parts = manifest.contains(kMigratedKey) ? Json() : PartChecksums(model, manifest);
  for (const auto& [part, checksum] : parts.items()) {
    if (Member(Member(manifest, kPartsKey), part) != checksum) changed.push_back("the " + part);
  }
  return changed;
}

Checksums RecordedForTensors(const Json& manifest) {
  Checksums recorded;
  for (const Json& pair : Member(manifest, kTensorsKey)) {
    if (uint64_t checksum = 0; absl::SimpleHexAtoi(TextMember(pair, "xxh3"), &checksum))
      recorded[TextMember(pair, "name")] = checksum;
  }
  return recorded;
}

// Tensors of more bytes than `largest` are not read.
Strings Changes(const Model& model, const Json& manifest, size_t largest = SIZE_MAX) {
  if (manifest.is_null()) return {};
  Strings changed = ChangedParts(model, manifest);
  const Checksums recorded = RecordedForTensors(manifest);
  for (const auto& [name, tensor] : InitializersOf(model)) {
    if (!recorded.contains(name) || (tensor->byte_size() <= largest && recorded.at(name) != tensor->Checksum()))
      changed.push_back(name);
  }
  return changed;
}

absl::Status WrongChecksum(Strings names) {
  constexpr size_t kNamesShown = 5;
  if (names.size() > kNamesShown) {
    names[kNamesShown] = absl::StrCat("and ", names.size() - kNamesShown, " more");
    names.resize(kNamesShown + 1);
  }
  return Corrupt("the checksum is wrong for ", absl::StrJoin(names, ", "),
                 ". Either the file is damaged, its data file is from another save, or another program has trained or "
                 "edited it. If it has, accept the changes with `onnx-resume check --reseal`.");
}

}  // namespace

std::map<std::string, std::string> SealedMetadata(const Model& model, const Checksums& tensors) {
  std::map<std::string, std::string> metadata = model.metadata;
  Json manifest = ReadManifest(model);
  if (manifest.is_null()) return metadata;
  manifest.erase(kMigratedKey);
  const Json parts = PartChecksums(model, manifest);
  manifest[kPartsKey] = parts;
  Json& pairs = manifest[kTensorsKey] = Json::array();
  for (const auto& [name, checksum] : tensors) pairs.push_back({{"name", name}, {"xxh3", HexOf(checksum)}});
  metadata[kManifestKey] = DumpJson(manifest);
  return metadata;
}

Model Sealed(Model model) {
  Checksums tensors;
  for (const auto& [name, tensor] : InitializersOf(model)) tensors[name] = tensor->Checksum();
  model.metadata = SealedMetadata(model, tensors);
  return model;
}

void VerifyChecksums(const Model& model) {
  if (const Strings changed = Changes(model, ReadManifest(model)); !changed.empty()) Refuse(WrongChecksum(changed));
}

void VerifyLazily(Model& model) {
  constexpr size_t kLargestReadAtOnce = size_t{1} << 20;
  const Json manifest = ReadManifest(model);
  if (!Changes(model, manifest, kLargestReadAtOnce).empty()) VerifyChecksums(model);
  const Checksums recorded = RecordedForTensors(manifest);
  for (const auto& [name, tensor] : InitializersOf(model)) {
    if (recorded.contains(name) && tensor->byte_size() > kLargestReadAtOnce)
      *tensor = tensor->Expecting(recorded.at(name), WrongChecksum({name}));
  }
}

Strings AcceptEdits(Model& model) {
  Json manifest = ReadManifest(model);
  Strings changed = Changes(model, manifest);
  if (changed.empty()) return changed;
  const auto has_changed = [&](const char* part) { return std::ranges::count(changed, part) > 0; };
  if (has_changed("the model")) manifest.at("source").erase("model_config");
  if (has_changed("the settings")) manifest.at("source")["settings_edited"] = true;
  if (has_changed("the update")) manifest["update_edited"] = true;
  if (has_changed("the model") || has_changed("the update")) manifest.erase("proved");
  model.metadata[kManifestKey] = DumpJson(manifest);
  return changed;
}

}  // namespace onnx_resume
