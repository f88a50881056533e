// Views of tensors. None copies any elements.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <numeric>
#include <ranges>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

#include "onnx_resume/result.hpp"

#if __has_include(<Eigen/Core>) && !defined(ONNX_RESUME_NO_EIGEN)
#include <Eigen/Core>
#define ONNX_RESUME_HAS_EIGEN 1
#endif

namespace onnx_resume::inline v1 {

// Specialize it for a type of 16-bit floats of your own.
template <typename T>
inline constexpr DLDataType kDataType = {std::is_same_v<T, bool>       ? kDLBool
                                         : std::is_floating_point_v<T> ? kDLFloat
                                         : std::is_signed_v<T>         ? kDLInt
                                                                       : kDLUInt,
                                         std::is_arithmetic_v<T> ? 8 * sizeof(T) : 0, 1};

#ifdef ONNX_RESUME_HAS_EIGEN
template <>
inline constexpr DLDataType kDataType<Eigen::half> = {kDLFloat, 16, 1};
template <>
inline constexpr DLDataType kDataType<Eigen::bfloat16> = {kDLBfloat, 16, 1};

template <typename T,
          typename Plain = Eigen::Matrix<std::remove_const_t<T>, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>>
using MatrixMap = Eigen::Map<std::conditional_t<std::is_const_v<T>, const Plain, Plain>, Eigen::Unaligned,
                             Eigen::Stride<Eigen::Dynamic, Eigen::Dynamic>>;
#endif

template <typename T>
concept Element = (kDataType<std::remove_cvref_t<T>>.bits > 0);

// Any of Eigen's matrices, arrays, maps and blocks that lies in memory.
template <typename T>
concept EigenDense = requires(T matrix) { matrix.data(), matrix.rowStride(), matrix.colStride(); };

class Tensor {
 public:
  // Strides count elements. Without them the order is row-major.
  template <Element T>
  Tensor(T* data, std::vector<int64_t> shape, std::vector<int64_t> strides = {})
      : data_(const_cast<std::remove_const_t<T>*>(data)),
        dtype_(kDataType<std::remove_const_t<T>>),
        shape_(std::move(shape)),
        strides_(strides.empty() ? RowMajor(shape_) : std::move(strides)),
        is_writable_(!std::is_const_v<T>) {}

  // NOLINTBEGIN(google-explicit-constructor,bugprone-forwarding-reference-overload)
  template <Element T>
  Tensor(T& scalar) : Tensor(&scalar, {}) {}

  // A vector, an array or a span, with one axis.
  template <std::ranges::contiguous_range Range>
    requires(!EigenDense<Range> && Element<std::ranges::range_value_t<Range>>)
  Tensor(Range&& values) : Tensor(std::ranges::data(values), {std::ranges::ssize(values)}) {}

  // It has one axis if its type is a vector, and otherwise two.
  template <EigenDense Matrix>
  Tensor(Matrix&& matrix)
      : Tensor(matrix.data(), {matrix.rows(), matrix.cols()}, {matrix.rowStride(), matrix.colStride()}) {
    if constexpr (std::remove_cvref_t<Matrix>::IsVectorAtCompileTime) {
      shape_ = {matrix.size()};
      strides_ = {matrix.innerStride()};
    }
  }
  // NOLINTEND(google-explicit-constructor,bugprone-forwarding-reference-overload)

  // `owner` keeps the memory alive.
  Tensor(const DLTensor& tensor, bool is_writable, std::shared_ptr<const void> owner = {})
      : data_(static_cast<char*>(tensor.data) + tensor.byte_offset),
        device_(tensor.device),
        dtype_(tensor.dtype),
        shape_(tensor.shape, tensor.shape + tensor.ndim),
        strides_(tensor.strides ? std::vector(tensor.strides, tensor.strides + tensor.ndim) : RowMajor(shape_)),
        is_writable_(is_writable),
        owner_(std::move(owner)) {}

  DLDataType dtype() const { return dtype_; }
  std::span<const int64_t> shape() const { return shape_; }
  int64_t size() const { return std::accumulate(shape_.begin(), shape_.end(), int64_t{1}, std::multiplies()); }
  bool is_writable() const { return is_writable_; }

  // It points into this object. If the strides do not fit the shape, every call refuses it.
  DLTensor dlpack() const {
    return {data_,
            device_,
            shape_.size() == strides_.size() ? static_cast<int32_t>(shape_.size()) : -1,
            dtype_,
            const_cast<int64_t*>(shape_.data()),
            const_cast<int64_t*>(strides_.data()),
            0};
  }

  // `T` is the tensor's own type, and is const for a tensor of a run.
  template <Element T>
  Result<std::span<T>> Span() const {
    if (Status status = Check<T>(/*needs_row_major=*/true); !status) return status;
    return std::span(static_cast<T*>(data_), size());
  }

#ifdef ONNX_RESUME_HAS_EIGEN
  // The first axis gives the rows, and all the others the columns. So a vector is a column.
  template <Element T>
  Result<MatrixMap<T>> Matrix() const {
    const size_t rank = shape_.size();
    if (Status status = Check<T>(/*needs_row_major=*/rank > 2); !status) return status;
    const int64_t rows = rank > 0 ? shape_[0] : 1;
    return MatrixMap<T>(static_cast<T*>(data_), rows, rows > 0 ? size() / rows : 0,
                        {rank > 0 ? strides_[0] : 1, rank > 1 ? strides_.back() : 1});
  }
#endif

 private:
  static std::vector<int64_t> RowMajor(const std::vector<int64_t>& shape) {
    std::vector<int64_t> strides(shape.size());
    std::exclusive_scan(shape.rbegin(), shape.rend(), strides.rbegin(), int64_t{1}, std::multiplies());
    return strides;
  }

  template <typename T>
  Status Check(bool needs_row_major) const {
    constexpr DLDataType kWanted = kDataType<std::remove_const_t<T>>;
    if (dtype_.code != kWanted.code || dtype_.bits != kWanted.bits)
      return detail::Invalid("the tensor has another type. View it as its dtype(), or copy it with Run::Read.");
    if (!is_writable_ && !std::is_const_v<T>) return detail::Invalid("the tensor is read-only. View it as const.");
    if (strides_.size() != shape_.size() || (needs_row_major && strides_ != RowMajor(shape_)))
      return detail::Invalid("the tensor is not in row-major order.");
    return {};
  }

  void* data_;
  DLDevice device_ = {kDLCPU, 0};
  DLDataType dtype_;
  std::vector<int64_t> shape_;
  std::vector<int64_t> strides_;
  bool is_writable_;
  std::shared_ptr<const void> owner_;
};

// By name.
using Tensors = std::map<std::string, Tensor, std::less<>>;

namespace detail {

inline std::vector<OnnxResumeTensor> Lend(const Tensors& tensors) {
  std::vector<OnnxResumeTensor> lent;
  for (const auto& [name, tensor] : tensors) lent.push_back({name.c_str(), tensor.dlpack()});
  return lent;
}

}  // namespace detail
}  // namespace onnx_resume::inline v1
