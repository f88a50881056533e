#include "base/strided.h"

#include <algorithm>
#include <cstring>

#include "base/refusal.h"

namespace onnx_resume {
namespace {

// Each band of a transposed tensor needs a pass over the whole source, so those are wide.
constexpr int64_t kTransposedBandBytes = int64_t{96} << 20;
constexpr int64_t kBandBytes = int64_t{1} << 20;
constexpr int64_t kMappedBytes = int64_t{8} << 20;
constexpr int64_t kBlockElements = 1024;

// Copies a box of elements by halving it until it is small. Offsets and strides count elements.
template <size_t kWidth>
class Gatherer {
 public:
  Gatherer(const Bytes& bytes, const Shape& shape, const Ints& strides)
      : bytes_(bytes), box_(shape), from_(strides), to_(RowMajorStrides(shape)) {}

  void Stream(size_t axis, int64_t source, ChunkSink sink) {
    const int64_t limit = std::ranges::is_sorted(from_, std::greater<>()) ? kBandBytes : kTransposedBandBytes;
    const int64_t extent = box_[axis];
    const int64_t rows = limit / (to_[axis] * kSize);
    for (int64_t row = 0; row < extent; row += box_[axis]) {
      box_[axis] = std::clamp<int64_t>(rows, 1, extent - row);
      if (rows == 0) {
        Stream(axis + 1, source + row * from_[axis], sink);
        continue;
      }
      band_.resize(box_[axis] * to_[axis] * kWidth);
      CopyAndRelease(source + row * from_[axis], 0);
      for (size_t at = 0; at < band_.size(); at += kBandBytes) sink(std::string_view(band_).substr(at, kBandBytes));
    }
    box_[axis] = extent;
  }

 private:
  static constexpr int64_t kSize = kWidth;

  void Halve(size_t axis, int64_t source, int64_t target, void (Gatherer::*copy)(int64_t, int64_t)) {
    const int64_t extent = box_[axis];
    const int64_t half = box_[axis] = extent / 2;
    (this->*copy)(source, target);
    box_[axis] = extent - half;
    (this->*copy)(source + half * from_[axis], target + half * to_[axis]);
    box_[axis] = extent;
  }

  void CopyAndRelease(int64_t source, int64_t target) {
    int64_t span = 1;
    size_t widest = 0;
    for (size_t axis = 0; axis < box_.size(); ++axis) {
      span += (box_[axis] - 1) * from_[axis];
      if ((box_[axis] - 1) * from_[axis] > (box_[widest] - 1) * from_[widest]) widest = axis;
    }
    if (span * kSize > kMappedBytes) return Halve(widest, source, target, &Gatherer::CopyAndRelease);
    Copy(source, target);
    bytes_.Release(bytes_.view().substr(source * kWidth, span * kWidth));
  }

  void Copy(int64_t source, int64_t target) {
    if (ElementCount(box_) <= kBlockElements)
      return CopyBlock(0, bytes_.view().data() + source * kWidth, band_.data() + target * kWidth);
    Halve(std::ranges::max_element(box_) - box_.begin(), source, target, &Gatherer::Copy);
  }

  void CopyBlock(size_t axis, const char* source, char* target) const {
    const int64_t extent = box_[axis];
    const int64_t step = from_[axis] * kSize;
    if (axis + 1 == box_.size()) {
      for (int64_t i = 0; i < extent; ++i) std::memcpy(target + i * kSize, source + i * step, kWidth);
    } else {
      for (int64_t i = 0; i < extent; ++i) CopyBlock(axis + 1, source + i * step, target + i * to_[axis] * kSize);
    }
  }

  const Bytes& bytes_;
  Shape box_;
  Ints from_;
  Ints to_;
  std::string band_;
};

}  // namespace

void GatherStrided(const Bytes& bytes, size_t width, const Shape& shape, const Ints& strides, ChunkSink sink) {
  bytes.Verify();
  if (ElementCount(shape) == 0) return;
  // The stride of an axis of length 1 means nothing, and may be anything.
  Shape extents;
  Ints steps;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    extents.push_back(shape[axis]);
    steps.push_back(strides[axis]);
  }
  if (extents.empty()) return sink(bytes.view().substr(0, width));
  switch (width) {
    case 1: return Gatherer<1>(bytes, extents, steps).Stream(0, 0, sink);
    case 2: return Gatherer<2>(bytes, extents, steps).Stream(0, 0, sink);
    case 4: return Gatherer<4>(bytes, extents, steps).Stream(0, 0, sink);
    default: return Gatherer<8>(bytes, extents, steps).Stream(0, 0, sink);
  }
}

}  // namespace onnx_resume
