#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "optimizers/support/bytes.h"

namespace onnx_resume {

// The numbers are those of ONNX's TensorProto.DataType.
enum class DType : uint8_t {
  kUnknown = 0,
  kFloat32 = 1,
  kUint8 = 2,
  kInt8 = 3,
  kUint16 = 4,
  kInt16 = 5,
  kInt32 = 6,
  kInt64 = 7,
  kBool = 9,
  kFloat16 = 10,
  kFloat64 = 11,
  kUint32 = 12,
  kUint64 = 13,
  kBFloat16 = 16,
};

// kUnknown for a number or NumPy name that is none of the above.
DType DTypeFromOnnx(int64_t number);
DType DTypeFromName(std::string_view name);
std::string_view NameOf(DType dtype);
size_t SizeOf(DType dtype);
bool IsFloat(DType dtype);

// In a graph, a negative extent is one that is known only at run time.
using Shape = std::vector<int64_t>;
using Ints = std::vector<int64_t>;

bool IsStatic(const Shape& shape);
int64_t ElementCount(const Shape& shape);
Ints RowMajorStrides(const Shape& shape);
std::string ShapeText(const Shape& shape);

// A type, a shape, strides and a place. Copies share the bytes, which are little-endian and read on demand.
class Tensor {
 public:
  Tensor() = default;

  // Checks that the bytes hold the shape. Strides count elements; without them the order is row-major.
  static absl::StatusOr<Tensor> View(DType dtype, Shape shape, Bytes bytes, Ints strides = {});
  static Tensor FromDoubles(DType dtype, Shape shape, std::span<const double> values);
  static Tensor FromInts(Shape shape, std::span<const int64_t> values);
  static Tensor Filled(DType dtype, Shape shape, double value);
  static Tensor Scalar(DType dtype, double value) { return Filled(dtype, {}, value); }

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int64_t count() const { return ElementCount(shape_); }
  size_t byte_size() const { return count() * SizeOf(dtype_); }

  // Streams the elements in row-major order.
  absl::Status ForEachChunk(ChunkSink sink) const;
  void CopyTo(void* destination) const;
  // The row-major bytes. They are shared, not copied, unless the tensor has strides.
  Bytes Contiguous() const;

  std::vector<double> ToDoubles() const;
  Ints ToInts() const;
  // The value of a tensor of one element.
  double Item() const { return ToDoubles().at(0); }
  Tensor Cast(DType dtype) const;
  // Each element times `factor`, plus `addend`.
  Tensor Affine(double factor, double addend) const;
  // A copy if the bytes are borrowed.
  Tensor Owned() const;
  // A view with the axes in another order.
  Tensor Transposed(const Ints& permutation) const;
  // The same elements in row-major order. The shape must have as many.
  Tensor Reshaped(Shape shape) const { return {dtype_, std::move(shape), Contiguous()}; }
  // Whether both show the same elements of the same memory.
  bool IsSameView(const Tensor& other) const;
  const void* address() const { return bytes_.view().data(); }

  // XXH3, 64 bits, of the row-major bytes.
  uint64_t Checksum() const;

 private:
  Tensor(DType dtype, Shape shape, Bytes bytes);

  DType dtype_ = DType::kUnknown;
  Shape shape_;
  Ints strides_;
  Bytes bytes_;
};

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

}  // namespace onnx_resume
