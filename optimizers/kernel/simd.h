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
#include <cstring>

namespace onnx_resume {

// The floats in the widest vector that this processor has: 4, 8 (AVX2) or 16 (AVX-512).
// ONNX_RESUME_LANES in the environment may lower it.
int VectorLanes();

enum class If : uint8_t { kLess, kLessOrEqual, kEqual };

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
  // result = a compares so with b ? then : otherwise. Written that way, GCC may do 16 lanes one by one.
  static void Choose(If condition, Vector& result, const Vector& a, const Vector& b, const Vector& then,
                     const Vector& otherwise) {
    if (condition == If::kLess) result = a < b ? then : otherwise;
    if (condition == If::kLessOrEqual) result = a <= b ? then : otherwise;
    if (condition == If::kEqual) result = a == b ? then : otherwise;
  }
  // NaN wins.
  static void Max(Vector& x, const Vector& y) {
    Choose(If::kLess, x, x, y, y, x);
    Choose(If::kEqual, x, y, y, x, y);
  }
  static void Min(Vector& x, const Vector& y) {
    Choose(If::kLess, x, y, x, y, x);
    Choose(If::kEqual, x, y, y, x, y);
  }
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
template <>
[[gnu::target("avx512f")]] inline void Simd<16>::Choose(If condition, Vector& result, const Vector& a, const Vector& b,
                                                        const Vector& then, const Vector& otherwise) {
  const __mmask16 holds = condition == If::kLess    ? _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ)
                          : condition == If::kEqual ? _mm512_cmp_ps_mask(a, b, _CMP_EQ_OQ)
                                                    : _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ);
  result = _mm512_mask_blend_ps(holds, otherwise, then);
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

// Calls work(simd, load, store) for each vector of a row of floats. Those two take the start of the row.
template <typename Work>
void ForEachVector(int64_t count, const Work& work) {
  Vectorized([&]<typename V>(V simd) {
    using Vector = V::Vector;
    int64_t at = 0;
    for (; at + V::kCount <= count; at += V::kCount) {
      work(
          simd, [at](Vector& to, const float* row) { to = V::At(row + at); },
          [at](float* row, const Vector& from) { V::At(row + at) = from; });
    }
    if (at == count) return;
    const size_t rest = (count - at) * sizeof(float);
    work(
        simd, [=](Vector& to, const float* row) { std::memcpy(&(to = Vector{}), row + at, rest); },
        [=](float* row, const Vector& from) { std::memcpy(row + at, &from, rest); });
  });
}

}  // namespace onnx_resume
