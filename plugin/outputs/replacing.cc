#include "plugin/outputs/replacing.h"

#include <absl/strings/match.h>
#include <absl/strings/strip.h>

#include <array>

#include "base/folder.h"
#include "converters/containers/safetensors.h"
#include "converters/torch/formats/formats.h"
#include "onnx_ext/lower/inference_model.h"
#include "onnx_ext/proto/model_file.h"
#include "onnx_ext/run/trained.h"
#include "optimizers/run.h"

namespace onnx_resume {
namespace {

constexpr std::array<std::string_view, 8> kKindNames = {
    "a run", "a lowered step",       "a safetensors file", "a web page",
    "a log", "a PyTorch checkpoint", "a Keras model",      "an inference model"};

// A model that is damaged is of no use to anyone, and writing it again is the remedy.
bool IsOwnModel(const Bytes& content, OutputKind kind) {
  if (!LooksLikeOnnx(content.view())) return false;
  const std::optional<ModelOutline> outline = OutlineOfFile(content, kStepName);
  if (!outline) return content.view().substr(0, 64).find(kOwnProducer) != std::string_view::npos;
  if (outline->has_training) return kind == OutputKind::kRun;
  return outline->producer == kOwnProducer &&
         kind == (outline->metadata.contains(kInferenceKey) ? OutputKind::kInference : OutputKind::kStep);
}

// The directory at the end of a zip archive names its members. The lite library has no reader of those.
bool IsZipWith(std::string_view bytes, std::string_view member) {
  constexpr size_t kSearched = 4096;
  const std::string_view end = bytes.substr(bytes.size() - std::min(bytes.size(), kSearched));
  return bytes.starts_with("PK\x03\x04") &&
         (absl::StrContains(bytes.substr(0, kSearched), member) || absl::StrContains(end, member));
}

}  // namespace

bool IsOfKind(const Bytes& content, OutputKind kind) {
  const std::string_view text = absl::StripPrefix(content.view(), "\xef\xbb\xbf");
  switch (kind) {
    case OutputKind::kRun:
    case OutputKind::kInference:
    case OutputKind::kStep: return IsOwnModel(content, kind);
    case OutputKind::kState: return LooksLikeSafetensors(content.view());
    case OutputKind::kPage: return absl::StartsWithIgnoreCase(text, "<!doctype html");
    case OutputKind::kLog:
      return text.substr(0, text.find_first_of("\r\n")) == kLogHeader ||
             text.starts_with(absl::StrCat(kLogHeader, ",validation_"));
    case OutputKind::kTorch: return torch::IsOldFile({.bytes = content}) || IsZipWith(content.view(), "/data.pkl");
    case OutputKind::kKeras: return IsZipWith(content.view(), "model.weights.h5");
  }
  return false;
}

void RequireSameKind(const std::filesystem::path& path, OutputKind kind, std::string_view force) {
  const Bytes content = MapIfFile(path);
  if (content.size() == 0 || IsOfKind(content, kind)) return;
  std::string_view found = LooksLikeOnnx(content.view()) ? "an ONNX model" : "a file of another kind";
  for (size_t other = 0; other < kKindNames.size(); ++other) {
    if (IsOfKind(content, static_cast<OutputKind>(other))) found = kKindNames[other];
  }
  Refuse(Invalid("writing ", path.string(), " would replace ", found, " with ", kKindNames[static_cast<size_t>(kind)],
                 ". Choose another name, or ", force, "."));
}

void RequireRoomForImport(const std::filesystem::path& path, std::string_view target, std::string_view force) {
  if (target == "onnx") return RequireSameKind(path, OutputKind::kInference, force);
  if (target != "trainer")
    return RequireSameKind(path, target == "keras" ? OutputKind::kKeras : OutputKind::kTorch, force);
  if (std::filesystem::exists(path) && !std::filesystem::is_empty(path))
    Refuse(Invalid(path.string(), " is not an empty folder. Choose another name, or ", force, "."));
}

void RequireNoProgressLost(const std::filesystem::path& path, const Model& model, int64_t step,
                           std::string_view force) {
  const auto there = WasTrained(model.metadata) ? std::nullopt : OutlineOfFile(MapIfFile(path), kStepName);
  if (!there || !WasTrained(there->metadata) || there->count <= step) return;
  Refuse(Invalid("writing ", path.string(), " would replace a run that has been trained to step ", there->count,
                 " with one at step ", step, ". Resume that run, choose another name, or ", force, "."));
}

}  // namespace onnx_resume
