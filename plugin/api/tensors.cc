#include "plugin/api/tensors.h"

#include <algorithm>
#include <array>

#include "base/refusal.h"

namespace onnx_resume {
namespace {

constexpr std::array<std::pair<uint8_t, std::string_view>, 5> kKinds = {
    {{kDLBfloat, "bfloat"}, {kDLFloat, "float"}, {kDLInt, "int"}, {kDLUInt, "uint"}, {kDLBool, "bool"}}};

DType DTypeOf(DLDataType type) {
  for (const auto& [code, name] : kKinds) {
    if (code == type.code && type.lanes == 1)
      return DTypeFromName(code == kDLBool && type.bits == 8 ? std::string(name) : absl::StrCat(name, type.bits));
  }
  return DType::kUnknown;
}

}  // namespace

Ints StridesOf(const DLTensor& tensor) {
  return tensor.strides ? Ints(tensor.strides, tensor.strides + tensor.ndim)
                        : RowMajorStrides(Shape(tensor.shape, tensor.shape + tensor.ndim));
}

Tensor Borrow(const DLTensor* tensor) {
  if (!tensor || tensor->ndim < 0 || (tensor->ndim > 0 && !tensor->shape))
    Refuse(Invalid("a tensor or its shape is NULL"));
  if (tensor->device.device_type != kDLCPU && tensor->device.device_type != kDLCUDAHost)
    Refuse(Invalid("a tensor is not in CPU memory. Copy it there first."));
  const DType dtype = DTypeOf(tensor->dtype);
  const Shape shape(tensor->shape, tensor->shape + tensor->ndim);
  if (dtype == DType::kUnknown || !IsStatic(shape)) Refuse(Invalid("a tensor has a negative size, or is not numeric"));
  const Ints strides = StridesOf(*tensor);
  if (!IsStatic(strides)) Refuse(Invalid("a tensor has a negative stride. Copy it into row-major order first."));
  size_t reach = ElementCount(shape) == 0 ? 0 : 1;
  for (size_t axis = 0; axis < shape.size() && reach > 0; ++axis) reach += (shape[axis] - 1) * strides[axis];
  if (reach > 0 && !tensor->data) Refuse(Invalid("a tensor's data is NULL"));
  return Tensor::View(
      dtype, shape,
      Bytes::Borrow({static_cast<const char*>(tensor->data) + tensor->byte_offset, reach * SizeOf(dtype)}), strides);
}

std::vector<NamedTensor> Borrow(const OnnxResumeTensor* tensors, size_t count) {
  if (count > 0 && !tensors) Refuse(Invalid("the list of tensors is NULL"));
  std::vector<NamedTensor> named;
  for (const auto& [name, tensor] : std::span(tensors, count))
    named.push_back({name ? name : "", At(name ? name : "", [&] { return Borrow(&tensor); })});
  return named;
}

void RequireFits(const Tensor& source, const DLTensor& destination) {
  const Tensor target = Borrow(&destination);
  // Another type must hold each value.
  const bool is_wider =
      IsFloat(target.dtype()) && IsFloat(source.dtype()) && SizeOf(target.dtype()) > SizeOf(source.dtype());
  if ((target.dtype() != source.dtype() && !is_wider) || target.shape() != source.shape())
    Refuse(Invalid("it is ", TypeText(source), ", and the destination is ", TypeText(target), "."));
  const Ints strides = StridesOf(destination);
  for (size_t axis = 0; axis < strides.size() && target.count() > 0; ++axis) {
    if (strides[axis] == 0 && target.shape()[axis] > 1) Refuse(Invalid("the destination has a stride of 0."));
  }
}

void CopyInto(const Tensor& source, const DLTensor& destination) {
  RequireFits(source, destination);
  const Tensor target = Borrow(&destination);
  const Shape& shape = target.shape();
  const Ints strides = StridesOf(destination);
  auto* memory = static_cast<char*>(const_cast<void*>(target.address()));
  if (strides == RowMajorStrides(shape)) return source.Cast(target.dtype()).CopyTo(memory);
  const size_t size = SizeOf(target.dtype());
  Ints index(shape.size());
  int64_t offset = 0;
  source.Cast(target.dtype()).ForEachChunk([&](std::string_view chunk) {
    for (size_t at = 0; at < chunk.size(); at += size) {
      chunk.copy(memory + offset * size, size, at);
      for (size_t axis = shape.size(); axis-- > 0;) {
        offset += strides[axis];
        if (++index[axis] < shape[axis]) break;
        offset -= strides[axis] * std::exchange(index[axis], 0);
      }
    }
  });
}

DLDataType DlpackType(DType dtype) {
  const auto* kind =
      std::ranges::find_if(kKinds, [&](const auto& each) { return NameOf(dtype).starts_with(each.second); });
  return kind == kKinds.end() ? DLDataType{} : DLDataType{kind->first, static_cast<uint8_t>(8 * SizeOf(dtype)), 1};
}

DLTensor Lend(const Tensor& tensor, Ints& strides) {
  strides = RowMajorStrides(tensor.shape());
  return {.data = const_cast<void*>(tensor.address()),
          .device = {kDLCPU, 0},
          .ndim = static_cast<int32_t>(tensor.shape().size()),
          .dtype = DlpackType(tensor.dtype()),
          .shape = const_cast<int64_t*>(tensor.shape().data()),
          .strides = strides.data()};
}

}  // namespace onnx_resume
