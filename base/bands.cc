#include "base/bands.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "base/refusal.h"

namespace onnx_resume {

void ForEachBand(std::span<const Tensor> tensors, absl::FunctionRef<void(const Band&)> visit) {
  std::vector<Tensor> others;
  for (const Tensor& tensor : tensors.subspan(1)) others.push_back(tensor.Flat());
  int64_t end = 0;
  tensors[0].ForEachPart([&](const Tensor& part) {
    const int64_t begin = std::exchange(end, end + part.count());
    Band band = {part.ToDoubles()};
    for (const Tensor& other : others) band.push_back(other.Rows(begin, end).ToDoubles());
    visit(band);
  });
}

Magnitude MagnitudeOf(const Tensor& tensor) {
  Magnitude magnitude;
  ForEachBand({&tensor, 1}, [&](const Band& band) {
    double squares = 0;
    for (const double value : band[0]) {
      if (!std::isfinite(value)) {
        ++magnitude.not_finite;
        continue;
      }
      squares += value * value;
      magnitude.largest = std::max(magnitude.largest, std::abs(value));
    }
    magnitude.norm = std::hypot(magnitude.norm, std::sqrt(squares));
  });
  return magnitude;
}

Gap GapBetween(const Tensor& a, const Tensor& b) {
  Gap gap;
  ForEachBand(std::array{a, b}, [&](const Band& band) {
    for (size_t i = 0; i < band[0].size(); ++i) {
      const double x = band[0][i];
      const double y = band[1][i];
      const bool finite = std::isfinite(x) && std::isfinite(y);
      if (finite) gap.scale = std::max({gap.scale, std::abs(x), std::abs(y)});
      if (x == y || (std::isnan(x) && std::isnan(y))) continue;
      ++gap.unequal;
      gap.largest = std::max(gap.largest, finite ? std::abs(x - y) : INFINITY);
    }
  });
  return gap;
}

}  // namespace onnx_resume
