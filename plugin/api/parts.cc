#include "plugin/api/parts.h"

#include "onnx_ext/proto/onnx_tools.h"
#include "onnx_ext/run/checksums.h"

namespace onnx_resume {

std::vector<NamedTensor> PartsOf(const Model& model) {
  Model hollow = Sealed(model);
  std::vector<NamedTensor> parts(1);
  for (const auto& [name, tensor] : InitializersOf(hollow))
    parts.push_back({name, std::exchange(*tensor, Tensor::Filled(tensor->dtype(), {0}, 0))});
  const Bytes bytes(SerializeModel(hollow));
  parts[0].tensor = Tensor::View(DType::kUint8, {static_cast<int64_t>(bytes.size())}, bytes);
  return parts;
}

Model FromParts(const std::vector<NamedTensor>& parts) {
  Model model = ParseModel(parts.empty() ? "" : parts[0].tensor.Contiguous().view());
  const auto initializers = InitializersOf(model);
  if (initializers.size() + 1 != parts.size())
    Refuse(Corrupt("the run has ", initializers.size() + 1, " parts, and ", parts.size(), " were given."));
  for (size_t i = 1; const auto& [name, tensor] : initializers) *tensor = parts[i++].tensor.Owned();
  VerifyChecksums(model);
  return model;
}

}  // namespace onnx_resume
