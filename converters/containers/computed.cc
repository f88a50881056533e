#include "converters/containers/computed.h"

#include <algorithm>

#include "base/limits.h"

namespace onnx_resume {

Tensor Joined(const Shape& shape, std::vector<Tensor> parts) {
  double missing = 1;
  for (const int64_t extent : shape) missing *= static_cast<double>(extent);
  for (const Tensor& part : parts) missing -= static_cast<double>(part.count());
  const auto has_other_type = [&](const Tensor& part) { return part.dtype() != parts[0].dtype(); };
  if (parts.empty() || !IsStatic(shape) || shape.size() > limits::kTensorRank || missing != 0 ||
      std::ranges::any_of(parts, has_other_type))
    Refuse(Corrupt("its pieces do not add up to it. Copy all the files again, from one save."));
  const DType dtype = parts[0].dtype();
  std::erase_if(parts, [](const Tensor& part) { return part.count() == 0; });
  if (parts.empty()) return Tensor::View(dtype, shape, Bytes());
  return Tensor::Streamed(dtype, shape, [pieces = std::move(parts)](ChunkSink sink) {
    for (const Tensor& piece : pieces) piece.ForEachChunk(sink);
  });
}

Tensor Blended(const Tensor& from, const Tensor& to, double share) {
  return Tensor::Streamed(from.dtype(), from.shape(), [from, to, share](ChunkSink sink) {
    const Tensor all_ends = to.Flat();
    int64_t done = 0;
    from.ForEachPart([&](const Tensor& part) {
      std::vector<double> values = part.ToDoubles();
      const std::vector<double> ends = all_ends.Rows(done, done + part.count()).ToDoubles();
      for (size_t i = 0; i < values.size(); ++i) values[i] += (ends[i] - values[i]) * share;
      done += part.count();
      Tensor::FromDoubles(part.dtype(), part.shape(), values).ForEachChunk(sink);
    });
  });
}

}  // namespace onnx_resume
