#include "optimizers/tensor.h"

#include <absl/strings/str_join.h>

#include <Eigen/Core>
#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#define XXH_STATIC_LINKING_ONLY
#include <xxhash.h>

#include "optimizers/support/status.h"

namespace onnx_resume {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kMaxRank = 32;
constexpr int64_t kMaxElements = int64_t{1} << 48;
constexpr size_t kGatherBytes = size_t{1} << 20;

struct DTypeFacts {
  DType dtype;
  std::string_view name;
  size_t size;
};
constexpr std::array<DTypeFacts, 14> kDTypes = {{
    {DType::kUnknown, "unknown", 0},
    {DType::kFloat32, "float32", 4},
    {DType::kFloat64, "float64", 8},
    {DType::kFloat16, "float16", 2},
    {DType::kBFloat16, "bfloat16", 2},
    {DType::kInt8, "int8", 1},
    {DType::kInt16, "int16", 2},
    {DType::kInt32, "int32", 4},
    {DType::kInt64, "int64", 8},
    {DType::kUint8, "uint8", 1},
    {DType::kUint16, "uint16", 2},
    {DType::kUint32, "uint32", 4},
    {DType::kUint64, "uint64", 8},
    {DType::kBool, "bool", 1},
}};

template <typename Key, typename Projection>
const DTypeFacts& FactsBy(const Key& key, Projection projection) {
  const auto* found = std::ranges::find(kDTypes, key, projection);
  return found == kDTypes.end() ? kDTypes[0] : *found;
}

// Calls `visit` with a zero of the C++ type.
template <typename Visitor>
void WithType(DType dtype, Visitor visit) {
  switch (dtype) {
    case DType::kFloat32: return visit(float{});
    case DType::kFloat64: return visit(double{});
    case DType::kFloat16: return visit(Eigen::half{});
    case DType::kBFloat16: return visit(Eigen::bfloat16{});
    case DType::kInt8: return visit(int8_t{});
    case DType::kInt16: return visit(int16_t{});
    case DType::kInt32: return visit(int32_t{});
    case DType::kInt64: return visit(int64_t{});
    case DType::kBool:
    case DType::kUint8: return visit(uint8_t{});
    case DType::kUint16: return visit(uint16_t{});
    case DType::kUint32: return visit(uint32_t{});
    case DType::kUint64: return visit(uint64_t{});
    case DType::kUnknown: return;
  }
}

bool IsRowMajor(const Shape& shape, const Ints& strides) {
  const Ints dense = RowMajorStrides(shape);
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (shape[axis] != 1 && strides[axis] != dense[axis]) return false;
  }
  return true;
}

template <typename To, typename From>
To Convert(From value) {
  if constexpr (std::is_integral_v<To> && !std::is_integral_v<From>) {
    // Out of range, a plain cast is undefined.
    const auto wide = static_cast<double>(value);
    return static_cast<To>(std::abs(wide) < 0x1p63 ? static_cast<int64_t>(wide) : INT64_MIN);
  } else {
    return static_cast<To>(value);
  }
}

template <typename Number>
std::vector<Number> Decode(DType dtype, std::string_view bytes, int64_t count) {
  std::vector<Number> numbers(count);
  WithType(dtype, [&](auto element) {
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(static_cast<void*>(&element), bytes.data() + i * sizeof(element), sizeof(element));
      numbers[i] = Convert<Number>(element);
    }
  });
  return numbers;
}

template <typename Source>
Bytes Encode(DType dtype, int64_t count, Source number_at) {
  std::string bytes(count * SizeOf(dtype), '\0');
  WithType(dtype, [&](auto element) {
    for (int64_t i = 0; i < count; ++i) {
      element = Convert<decltype(element)>(dtype == DType::kBool ? number_at(i) != 0 : number_at(i));
      std::memcpy(bytes.data() + i * sizeof(element), &element, sizeof(element));
    }
  });
  return Bytes(std::move(bytes));
}

}  // namespace

DType DTypeFromOnnx(int64_t number) {
  return FactsBy(number, [](const DTypeFacts& facts) { return static_cast<int64_t>(facts.dtype); }).dtype;
}
DType DTypeFromName(std::string_view name) { return FactsBy(name, &DTypeFacts::name).dtype; }
std::string_view NameOf(DType dtype) { return FactsBy(dtype, &DTypeFacts::dtype).name; }
size_t SizeOf(DType dtype) { return FactsBy(dtype, &DTypeFacts::dtype).size; }
bool IsFloat(DType dtype) { return NameOf(dtype).find("float") != std::string_view::npos; }

bool IsStatic(const Shape& shape) {
  return std::ranges::all_of(shape, [](int64_t extent) { return extent >= 0; });
}

int64_t ElementCount(const Shape& shape) {
  uint64_t count = 1;
  for (const int64_t extent : shape) count *= static_cast<uint64_t>(extent);
  return static_cast<int64_t>(count);
}

Ints RowMajorStrides(const Shape& shape) {
  Ints strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis-- > 1;) strides[axis - 1] = strides[axis] * shape[axis];
  return strides;
}

std::string ShapeText(const Shape& shape) {
  const auto extent_text = [](std::string* text, int64_t extent) { *text += extent < 0 ? "?" : absl::StrCat(extent); };
  return absl::StrCat("[", absl::StrJoin(shape, ", ", extent_text), "]");
}

Tensor::Tensor(DType dtype, Shape shape, Bytes bytes)
    : dtype_(dtype), shape_(std::move(shape)), bytes_(std::move(bytes)) {}

absl::StatusOr<Tensor> Tensor::View(DType dtype, Shape shape, Bytes bytes, Ints strides) {
  if (dtype == DType::kUnknown) return Unsupported("the element type is not a plain number type");
  double count = 1;
  for (const int64_t extent : shape) count *= static_cast<double>(std::max<int64_t>(extent, 1));
  if (shape.size() > kMaxRank || !IsStatic(shape) || count > static_cast<double>(kMaxElements)) {
    return Corrupt("the shape ", ShapeText(shape), " is impossible; the file is damaged");
  }
  auto reach = static_cast<double>(ElementCount(shape));
  if (!strides.empty() && reach > 0) {
    if (strides.size() != shape.size() || !IsStatic(strides)) return Corrupt("the strides do not fit the shape");
    reach = 1;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      reach += static_cast<double>(shape[axis] - 1) * static_cast<double>(strides[axis]);
    }
  }
  const double needed = reach * static_cast<double>(SizeOf(dtype));
  const auto held = static_cast<double>(bytes.size());
  if (strides.empty() ? needed != held : needed > held) {
    return Corrupt(NameOf(dtype), ShapeText(shape), " needs ", Convert<int64_t>(needed), " bytes, but has ",
                   bytes.size(), ". The file is cut short or damaged; copy or save it again.");
  }
  if (reach == 0 || IsRowMajor(shape, strides))
    return Tensor(dtype, std::move(shape), *bytes.Slice(0, Convert<int64_t>(needed)));
  Tensor tensor(dtype, std::move(shape), std::move(bytes));
  tensor.strides_ = std::move(strides);
  return tensor;
}

Tensor Tensor::FromDoubles(DType dtype, Shape shape, std::span<const double> values) {
  return {dtype, std::move(shape), Encode(dtype, std::ssize(values), [&](int64_t i) { return values[i]; })};
}

Tensor Tensor::FromInts(Shape shape, std::span<const int64_t> values) {
  return {DType::kInt64, std::move(shape),
          Encode(DType::kInt64, std::ssize(values), [&](int64_t i) { return values[i]; })};
}

Tensor Tensor::Filled(DType dtype, Shape shape, double value) {
  Tensor tensor(dtype, std::move(shape), Encode(dtype, 1, [&](int64_t) { return value; }));
  if (tensor.count() != 1) tensor.strides_.assign(tensor.shape_.size(), 0);
  return tensor;
}

absl::Status Tensor::ForEachChunk(ChunkSink sink) const {
  if (strides_.empty()) return bytes_.ForEachChunk(sink);
  const size_t size = SizeOf(dtype_);
  std::string chunk;
  Ints index(shape_.size(), 0);
  int64_t offset = 0;
  for (int64_t left = count(); left > 0; --left) {
    chunk.append(bytes_.view().data() + offset * size, size);
    for (size_t axis = shape_.size(); axis-- > 0;) {
      offset += strides_[axis];
      if (++index[axis] < shape_[axis]) break;
      offset -= strides_[axis] * std::exchange(index[axis], 0);
    }
    if (chunk.size() >= kGatherBytes || left == 1) {
      RETURN_IF_ERROR(sink(chunk));
      chunk.clear();
    }
  }
  return absl::OkStatus();
}

void Tensor::CopyTo(void* destination) const {
  auto* next = static_cast<char*>(destination);
  ForEachChunk([&](std::string_view chunk) {
    next = std::ranges::copy(chunk, next).out;
    return absl::OkStatus();
  }).IgnoreError();
}

Bytes Tensor::Contiguous() const {
  if (strides_.empty()) return bytes_;
  std::string gathered(byte_size(), '\0');
  CopyTo(gathered.data());
  return Bytes(std::move(gathered));
}

std::vector<double> Tensor::ToDoubles() const { return Decode<double>(dtype_, Contiguous().view(), count()); }
Ints Tensor::ToInts() const { return Decode<int64_t>(dtype_, Contiguous().view(), count()); }

Tensor Tensor::Cast(DType dtype) const {
  if (dtype == dtype_) return *this;
  if (IsFloat(dtype_)) return FromDoubles(dtype, shape_, ToDoubles());
  const Ints values = ToInts();
  return {dtype, shape_, Encode(dtype, count(), [&](int64_t i) { return values[i]; })};
}

Tensor Tensor::Affine(double factor, double addend) const {
  if (factor == 1 && addend == 0) return *this;
  std::vector<double> values = ToDoubles();
  for (double& value : values) value = value * factor + addend;
  return FromDoubles(dtype_, shape_, values);
}

Tensor Tensor::Owned() const {
  if (!bytes_.is_borrowed()) return *this;
  std::string copy(byte_size(), '\0');
  CopyTo(copy.data());
  return {dtype_, shape_, Bytes(std::move(copy))};
}

Tensor Tensor::Transposed(const Ints& permutation) const {
  const Ints own = strides_.empty() ? RowMajorStrides(shape_) : strides_;
  Shape shape;
  Ints strides;
  for (const int64_t axis : permutation) {
    shape.push_back(shape_.at(axis));
    strides.push_back(own[axis]);
  }
  return *View(dtype_, shape, bytes_, strides);
}

bool Tensor::IsSameView(const Tensor& other) const {
  return address() == other.address() && dtype_ == other.dtype_ && shape_ == other.shape_ && strides_ == other.strides_;
}

uint64_t Tensor::Checksum() const {
  XXH3_state_t state;
  XXH3_64bits_reset(&state);
  ForEachChunk([&](std::string_view chunk) {
    XXH3_64bits_update(&state, chunk.data(), chunk.size());
    return absl::OkStatus();
  }).IgnoreError();
  return XXH3_64bits_digest(&state);
}

}  // namespace onnx_resume
