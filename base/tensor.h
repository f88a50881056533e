#pragma once

#include <absl/status/statusor.h>

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/bytes.h"

#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__)
#error "-Ofast, -ffast-math and their parts change results and remove the checks for NaN. Build without them."
#endif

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
// Reading verifies any checksum that the place has.
class Tensor {
 public:
  Tensor() = default;

  // Checks that the bytes hold the shape. Strides count elements; without them the order is row-major.
  static Tensor View(DType dtype, Shape shape, Bytes bytes, Ints strides = {});
  // The elements come from `produce`, in row-major order and in chunks of whole elements, each time they are read.
  using Producer = std::function<void(ChunkSink)>;
  static Tensor Streamed(DType dtype, Shape shape, Producer produce);
  static Tensor FromDoubles(DType dtype, Shape shape, std::span<const double> values);
  static Tensor FromInts(Shape shape, std::span<const int64_t> values);
  static Tensor Filled(DType dtype, Shape shape, double value);
  static Tensor Scalar(DType dtype, double value) { return Filled(dtype, {}, value); }

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  int64_t count() const { return ElementCount(shape_); }
  size_t byte_size() const { return count() * SizeOf(dtype_); }

  // Streams the elements in row-major order.
  void ForEachChunk(ChunkSink sink) const;
  // The same, as flat tensors that last for the call.
  void ForEachPart(absl::FunctionRef<void(const Tensor&)> sink) const;
  void CopyTo(void* destination) const;
  // The row-major bytes. They are shared, not copied, if they exist already.
  Bytes Contiguous() const;
  // Row-major, and at an address that suits the type.
  Tensor InMemory() const;
  // The same tensor, which must have this Checksum().
  Tensor Expecting(uint64_t checksum, absl::Status mismatch) const;
  void Verify() const;

  std::vector<double> ToDoubles() const;
  Ints ToInts() const;
  // The value of a tensor of one element.
  double Item() const { return ToDoubles().at(0); }
  // A large result of these two is computed as it is read.
  Tensor Cast(DType dtype) const;
  // Each element times `factor`, plus `addend`.
  Tensor Affine(double factor, double addend) const;
  // A copy if the bytes are borrowed, or lie in a file that may change.
  Tensor Owned() const;
  // Makes each of them Owned, in one block of memory and on several threads.
  static void OwnAll(std::span<Tensor* const> tensors);
  // A view with the axes in another order.
  Tensor Transposed(const Ints& permutation) const;
  // The same elements in row-major order. The shape must have as many.
  Tensor Reshaped(Shape shape) const;
  // With one axis, and at rest, so that any range of it is quick to read. It may go through a temporary file.
  Tensor Flat() const;
  // A range of the first axis.
  Tensor Rows(int64_t begin, int64_t end) const;
  // Whether both show the same elements of the same memory.
  bool IsSameView(const Tensor& other) const;
  const void* address() const { return producer_ ? static_cast<const void*>(producer_.get()) : bytes_.view().data(); }

  // The first element, unverified. Tensors that differ in it need not be read to be told apart.
  std::string Glimpse() const;
  // XXH3, 64 bits, of the row-major bytes.
  uint64_t Checksum() const;

 private:
  Tensor(DType dtype, Shape shape, Bytes bytes);
  Tensor Derived(DType dtype, Shape shape, Producer produce) const;
  Tensor Copied() const;

  DType dtype_ = DType::kUnknown;
  Shape shape_;
  Ints strides_;
  Bytes bytes_;  // With a producer, they only tell whether what that reads may change.
  std::shared_ptr<const Producer> producer_;
};

// "float32[2, 3]"
std::string TypeText(const Tensor& tensor);

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

}  // namespace onnx_resume
