#include "optimizers/kernel/buffer.h"

#include <algorithm>
#include <cstring>

#include "base/platform/system.h"
#include "optimizers/kernel/simd.h"

namespace onnx_resume {
namespace {

// Floats without their sign are ordered as their bits are.
template <typename Bits>
bool ExponentsAreBelow(std::string_view bytes, int fraction_bits, int exponent) {
  constexpr auto kMagnitude = static_cast<Bits>(static_cast<Bits>(-1) >> 1);
  Bits largest = 0;
  Vectorized([&](auto) {
    Bits found = 0;
    for (size_t i = 0; i < bytes.size() / sizeof(Bits); ++i) {
      Bits bits = 0;
      std::memcpy(&bits, bytes.data() + i * sizeof(Bits), sizeof(Bits));
      bits &= kMagnitude;
      found = bits > found ? bits : found;
    }
    largest = found;
  });
  const auto infinite = static_cast<int>(kMagnitude >> fraction_bits);
  return static_cast<int>(largest >> fraction_bits) < std::min(infinite, infinite / 2 + exponent);
}

}  // namespace

Buffer::Buffer(const Tensor& tensor) : memory_(platform::AllocateAligned(tensor.byte_size()), std::free) {
  tensor.CopyTo(memory_.get());
  view_ = Tensor::View(tensor.dtype(), tensor.shape(), Bytes::Borrow({memory_.get(), tensor.byte_size()}));
}

bool IsBelow(const Tensor& tensor, int exponent) {
  const Bytes bytes = tensor.Contiguous();
  switch (tensor.dtype()) {
    case DType::kFloat16: return ExponentsAreBelow<uint16_t>(bytes.view(), 10, exponent);
    case DType::kBFloat16: return ExponentsAreBelow<uint16_t>(bytes.view(), 7, exponent);
    case DType::kFloat32: return ExponentsAreBelow<uint32_t>(bytes.view(), 23, exponent);
    case DType::kFloat64: return ExponentsAreBelow<uint64_t>(bytes.view(), 52, exponent);
    default: return true;
  }
}

}  // namespace onnx_resume
