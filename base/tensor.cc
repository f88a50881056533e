#include "base/tensor.h"

#include <absl/strings/str_join.h>

#include <Eigen/Core>
#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstring>
#include <future>

#include "base/limits.h"
#include "base/platform/process.h"
#include "base/refusal.h"
#include "base/strided.h"

namespace onnx_resume {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kLargestEager = int64_t{1} << 12;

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
std::vector<Number> Decode(DType dtype, const Bytes& source, int64_t count) {
  const std::string_view bytes = source.view();
  std::vector<Number> numbers(count);
  WithType(dtype, [&](auto element) {
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(static_cast<void*>(&element), bytes.data() + i * sizeof(element), sizeof(element));
      numbers[i] = Convert<Number>(element);
    }
  });
  source.Release(bytes);
  source.Verify();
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

std::string TypeText(const Tensor& tensor) { return absl::StrCat(NameOf(tensor.dtype()), ShapeText(tensor.shape())); }

Tensor::Tensor(DType dtype, Shape shape, Bytes bytes)
    : dtype_(dtype), shape_(std::move(shape)), bytes_(std::move(bytes)) {}

Tensor Tensor::View(DType dtype, Shape shape, Bytes bytes, Ints strides) {
  if (dtype == DType::kUnknown) Refuse(Unsupported("the element type is not a number type that ONNX has"));
  if (shape.size() > limits::kTensorRank)
    Refuse(Corrupt("it has ", shape.size(), " axes, and the limit is ", limits::kTensorRank, "; the file is damaged"));
  double count = 1;
  for (const int64_t extent : shape) count *= static_cast<double>(std::max<int64_t>(extent, 1));
  if (!IsStatic(shape) || count > static_cast<double>(limits::kTensorElements)) {
    Refuse(Corrupt("the shape ", ShapeText(shape), " is impossible; the file is damaged"));
  }
  auto reach = static_cast<double>(ElementCount(shape));
  if (!strides.empty() && reach > 0) {
    if (strides.size() != shape.size() || !IsStatic(strides)) Refuse(Corrupt("the strides do not fit the shape"));
    reach = 1;
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      reach += static_cast<double>(shape[axis] - 1) * static_cast<double>(strides[axis]);
    }
  }
  const double needed = reach * static_cast<double>(SizeOf(dtype));
  const auto held = static_cast<double>(bytes.size());
  if (strides.empty() ? needed != held : needed > held) {
    Refuse(Corrupt(NameOf(dtype), ShapeText(shape), " needs ", Convert<int64_t>(needed), " bytes, but has ",
                   bytes.size(), ". The file is cut short or damaged; copy or save it again."));
  }
  if (reach == 0 || IsRowMajor(shape, strides))
    return Tensor(dtype, std::move(shape), bytes.Slice(0, Convert<int64_t>(needed)));
  Tensor tensor(dtype, std::move(shape), std::move(bytes));
  tensor.strides_ = std::move(strides);
  return tensor;
}

Tensor Tensor::Streamed(DType dtype, Shape shape, Producer produce) {
  Tensor tensor(dtype, std::move(shape), Bytes(std::string()));
  tensor.producer_ = std::make_shared<const Producer>(std::move(produce));
  return tensor;
}

Tensor Tensor::Derived(DType dtype, Shape shape, Producer produce) const {
  Tensor tensor = Streamed(dtype, std::move(shape), std::move(produce));
  if (bytes_.may_change()) tensor.bytes_ = Bytes();
  return tensor.count() <= kLargestEager ? tensor.Copied() : tensor;
}

Tensor Tensor::Copied() const {
  std::string copy(byte_size(), '\0');
  CopyTo(copy.data());
  return {dtype_, shape_, Bytes(std::move(copy))};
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

void Tensor::ForEachChunk(ChunkSink sink) const {
  if (producer_) return (*producer_)(sink);
  return strides_.empty() ? bytes_.ForEachChunk(sink) : GatherStrided(bytes_, SizeOf(dtype_), shape_, strides_, sink);
}

void Tensor::ForEachPart(absl::FunctionRef<void(const Tensor&)> sink) const {
  constexpr size_t kPartBytes = size_t{64} << 10;
  return ForEachChunk([&](std::string_view chunk) {
    for (size_t at = 0; at < chunk.size(); at += kPartBytes) {
      const std::string_view part = chunk.substr(at, kPartBytes);
      sink({dtype_, {static_cast<int64_t>(part.size() / SizeOf(dtype_))}, Bytes::Borrow(part)});
    }
  });
}

void Tensor::CopyTo(void* destination) const {
  auto* next = static_cast<char*>(destination);
  ForEachChunk([&](std::string_view chunk) { next = std::ranges::copy(chunk, next).out; });
}

Bytes Tensor::Contiguous() const {
  if (producer_ || !strides_.empty()) return Copied().bytes_;
  bytes_.Verify();
  return bytes_;
}

Tensor Tensor::InMemory() const {
  const Tensor plain(dtype_, shape_, Contiguous());
  return reinterpret_cast<uintptr_t>(plain.address()) % std::max<size_t>(SizeOf(dtype_), 1) == 0 ? plain : Copied();
}

Tensor Tensor::Expecting(uint64_t checksum, absl::Status mismatch) const {
  return {dtype_, shape_, Contiguous().Expecting(checksum, Xxh3(), std::move(mismatch))};
}

void Tensor::Verify() const {
  return producer_ ? ForEachChunk([](std::string_view) { return; }) : bytes_.Verify();
}

std::vector<double> Tensor::ToDoubles() const { return Decode<double>(dtype_, Contiguous(), count()); }
Ints Tensor::ToInts() const { return Decode<int64_t>(dtype_, Contiguous(), count()); }

Tensor Tensor::Cast(DType dtype) const {
  if (dtype == dtype_) return *this;
  return Derived(dtype, shape_, [source = *this, dtype](ChunkSink sink) {
    return source.ForEachPart([&](const Tensor& part) {
      if (IsFloat(part.dtype())) return sink(FromDoubles(dtype, part.shape(), part.ToDoubles()).bytes_.view());
      const Ints values = part.ToInts();
      return sink(Encode(dtype, part.count(), [&](int64_t i) { return values[i]; }).view());
    });
  });
}

Tensor Tensor::Affine(double factor, double addend) const {
  if (factor == 1 && addend == 0) return *this;
  return Derived(dtype_, shape_, [source = *this, factor, addend](ChunkSink sink) {
    return source.ForEachPart([&](const Tensor& part) {
      std::vector<double> values = part.ToDoubles();
      for (double& value : values) value = value * factor + addend;
      return sink(FromDoubles(part.dtype(), part.shape(), values).bytes_.view());
    });
  });
}

Tensor Tensor::Owned() const { return bytes_.may_change() ? Copied() : *this; }

void Tensor::OwnAll(std::span<Tensor* const> tensors) {
  constexpr size_t kAlignment = 64;
  constexpr size_t kBytesForThread = size_t{16} << 20;
  constexpr size_t kMostThreads = 8;
  std::vector<std::pair<Tensor*, size_t>> places;
  size_t total = 0;
  for (Tensor* tensor : tensors) {
    // A producer need not be safe on other threads.
    if (tensor->producer_) *tensor = tensor->Owned();
    if (!tensor->bytes_.may_change()) continue;
    places.emplace_back(tensor, total);
    total += (tensor->byte_size() + kAlignment - 1) / kAlignment * kAlignment;
  }
  const Bytes block = Bytes::Filled(total, [&](char* memory) {
    std::atomic<size_t> next = 0;
    const auto copy = [&] {
      for (size_t i = next++; i < places.size(); i = next++) places[i].first->CopyTo(memory + places[i].second);
    };
    std::vector<std::future<void>> helpers;
    while (helpers.size() + 1 <
           std::min<size_t>({total / kBytesForThread, kMostThreads, static_cast<size_t>(platform::CoreCount())}))
      helpers.push_back(std::async(copy));
    copy();
    for (std::future<void>& helper : helpers) helper.get();
  });
  for (const auto& [tensor, offset] : places)
    *tensor = {tensor->dtype_, tensor->shape_, block.Slice(offset, tensor->byte_size())};
}

Tensor Tensor::Reshaped(Shape shape) const {
  if (!producer_ && strides_.empty()) return {dtype_, std::move(shape), bytes_};
  return Derived(dtype_, std::move(shape), [source = *this](ChunkSink sink) { return source.ForEachChunk(sink); });
}

Tensor Tensor::Flat() const {
  constexpr size_t kLargestCopied = size_t{32} << 20;
  if ((!producer_ && strides_.empty()) || byte_size() <= kLargestCopied)
    return {dtype_, {count()}, producer_ || !strides_.empty() ? Copied().bytes_ : bytes_};
  return {dtype_, {count()}, Bytes::Spill([&](ChunkSink sink) { return ForEachChunk(sink); })};
}

Tensor Tensor::Rows(int64_t begin, int64_t end) const {
  Shape shape = shape_;
  shape.at(0) = end - begin;
  if (ElementCount(shape) == 0) return {dtype_, shape, Bytes()};
  const Ints strides = strides_.empty() ? RowMajorStrides(shape_) : strides_;
  const size_t offset = begin * strides[0] * SizeOf(dtype_);
  if (!producer_) return View(dtype_, shape, bytes_.Slice(offset, bytes_.size() - offset), strides);
  return Derived(dtype_, shape, [source = *this, offset, last = end * strides[0] * SizeOf(dtype_)](ChunkSink sink) {
    size_t at = 0;
    return source.ForEachChunk([&](std::string_view chunk) {
      const size_t first = std::exchange(at, at + chunk.size());
      if (at <= offset || first >= last) return;
      return sink(chunk.substr(0, last - first).substr(std::max(offset, first) - first));
    });
  });
}

Tensor Tensor::Transposed(const Ints& permutation) const {
  if (producer_) return std::ranges::is_sorted(permutation) ? *this : Copied().Transposed(permutation);
  const Ints own = strides_.empty() ? RowMajorStrides(shape_) : strides_;
  Shape shape;
  Ints strides;
  for (const int64_t axis : permutation) {
    shape.push_back(shape_.at(axis));
    strides.push_back(own[axis]);
  }
  return View(dtype_, shape, bytes_, strides);
}

bool Tensor::IsSameView(const Tensor& other) const {
  return address() == other.address() && dtype_ == other.dtype_ && shape_ == other.shape_ && strides_ == other.strides_;
}

std::string Tensor::Glimpse() const {
  if (producer_) return "";
  std::string first(bytes_.view().substr(0, SizeOf(dtype_)));
  bytes_.Release(bytes_.view().substr(0, first.size()));
  return first;
}

uint64_t Tensor::Checksum() const {
  const RunningChecksum checksum = Xxh3();
  ForEachChunk([&](std::string_view chunk) { checksum(chunk); });
  return checksum({});
}

}  // namespace onnx_resume
