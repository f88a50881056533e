// Run-time choice of vector instructions.
//
// No file is compiled with other flags than the rest, so the linker cannot merge a wide copy of an inline function into
// code that every processor runs. Only functions that say so here are wide, with all that they call inlined.
#pragma once

#if defined(__x86_64__) && !defined(ONNX_RESUME_PORTABLE)
#define ONNX_RESUME_X86
#include <immintrin.h>
#endif

#include <cmath>
#include <cstdint>

namespace onnx_resume {

// The floats in the widest vector that this processor has: 4, 8 (AVX2) or 16 (AVX-512).
// ONNX_RESUME_LANES in the environment may lower it.
int VectorLanes();

template <int kLanes>
struct Simd {
  // NOLINTBEGIN(modernize-use-using): an alias would drop the attributes.
  typedef float Vector __attribute__((vector_size(4 * kLanes)));
  typedef int32_t Bits __attribute__((vector_size(4 * kLanes)));
  typedef float Unaligned __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
  // NOLINTEND(modernize-use-using)
  static constexpr int kCount = kLanes;

  static const Unaligned& At(const float* memory) { return *reinterpret_cast<const Unaligned*>(memory); }
  static Unaligned& At(float* memory) { return *reinterpret_cast<Unaligned*>(memory); }

  static void Abs(Vector& x) { x = reinterpret_cast<Vector>(reinterpret_cast<Bits>(x) & INT32_MAX); }
  static void Sqrt(Vector& x) {
    for (int i = 0; i < kLanes; ++i) x[i] = std::sqrt(x[i]);
  }
};

#ifdef ONNX_RESUME_X86
template <>
inline void Simd<4>::Sqrt(Vector& x) {
  x = _mm_sqrt_ps(x);
}
template <>
[[gnu::target("avx")]] inline void Simd<8>::Sqrt(Vector& x) {
  x = _mm256_sqrt_ps(x);
}
template <>
[[gnu::target("avx512f")]] inline void Simd<16>::Sqrt(Vector& x) {
  x = _mm512_maskz_sqrt_ps(0xffff, x);
}
#endif

namespace simd {

template <typename Work>
[[gnu::flatten]] void Portable(const Work& work) {
  work(Simd<4>());
}

#ifdef ONNX_RESUME_X86
template <typename Work>
[[gnu::flatten, gnu::target("avx2,fma")]] void Avx2(const Work& work) {
  work(Simd<8>());
}

template <typename Work>
[[gnu::flatten, gnu::target("avx512f,avx512dq,avx512vl,avx512bw,fma")]] void Avx512(const Work& work) {
  work(Simd<16>());
}
#endif

}  // namespace simd

// Calls work(Simd<lanes>()), compiled for those vectors.
template <typename Work>
void Vectorized(const Work& work) {
#ifdef ONNX_RESUME_X86
  if (VectorLanes() == 16) return simd::Avx512(work);
  if (VectorLanes() == 8) return simd::Avx2(work);
#endif
  simd::Portable(work);
}

}  // namespace onnx_resume
