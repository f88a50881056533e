#include "converters/containers/npz.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <cstring>

#include "base/limits.h"
#include "converters/containers/archive.h"

namespace onnx_resume {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

// In a header such as {'descr': '<f4', 'fortran_order': False, 'shape': (3, 2), }.
std::string_view Between(std::string_view header, std::string_view opening, char closing) {
  const size_t start = header.find(opening);
  if (start == std::string_view::npos) return {};
  header.remove_prefix(start + opening.size());
  return header.substr(0, header.find(closing));
}

DType DTypeFromDescr(std::string_view descr) {
  static const std::map<char, std::string> kinds = {{'f', "float"}, {'i', "int"}, {'u', "uint"}};
  int size = 0;
  if (descr == "|b1") return DType::kBool;
  if (descr.size() < 3 || !kinds.contains(descr[1]) || !absl::SimpleAtoi(descr.substr(2, 2), &size))
    return DType::kUnknown;
  return DTypeFromName(absl::StrCat(kinds.at(descr[1]), 8 * size));
}

Tensor ReadNpy(const Bytes& bytes) {
  const std::string_view view = bytes.view();
  if (view.size() < 12 || !view.starts_with(kMagic)) Refuse(Corrupt("it is not a NumPy array"));
  const size_t count_width = view[6] == 1 ? 2 : 4;
  uint32_t header_size = 0;
  std::memcpy(&header_size, view.data() + 8, count_width);
  const Bytes header = bytes.Slice(8 + count_width, header_size);

  const std::string_view descr = Between(header.view(), "'descr': '", '\'');
  const DType dtype = DTypeFromDescr(descr);
  if (dtype == DType::kUnknown)
    Refuse(Invalid("its type '", descr.substr(0, 40), "' is not a plain number. Convert it with astype."));
  Shape shape;
  for (const std::string_view extent :
       absl::StrSplit(Between(header.view(), "'shape': (", ')'), ',', absl::SkipWhitespace())) {
    if (shape.size() > limits::kTensorRank || !absl::SimpleAtoi(extent, &shape.emplace_back()))
      Refuse(Corrupt("its shape is damaged"));
  }
  const size_t start = 8 + count_width + header_size;
  Bytes data = bytes.Slice(start, bytes.size() - start);
  Tensor::View(dtype, shape, data);  // Checks the size before any byte is swapped.

  if (descr[0] == '>') {
    std::string swapped(data.view());
    for (size_t i = 0; i < swapped.size(); i += SizeOf(dtype)) std::reverse(&swapped[i], &swapped[i] + SizeOf(dtype));
    data = Bytes(std::move(swapped));
  }
  Ints strides;
  if (Between(header.view(), "'fortran_order': ", ',') == "True") {
    for (int64_t stride = 1; const int64_t extent : shape) strides.push_back(std::exchange(stride, stride * extent));
  }
  return Tensor::View(dtype, shape, data, strides);
}

}  // namespace

Arrays ReadNpz(const std::filesystem::path& path) {
  const Bytes bytes = Bytes::MapFile(path);
  if (!LooksLikeZip(bytes.view())) {
    Refuse(Invalid(path.string(), bytes.size() == 0 ? " is empty" : " is not an .npz archive",
                   ". Write it with numpy.savez(path, x=..., y=...)."));
  }
  const Members members = At(path.string(), [&] {
    return ReadZip(bytes, [](std::string_view name, uint64_t) {
      return name.ends_with(".npy") ? MemberUse::kVerified : MemberUse::kNot;
    });
  });
  Arrays arrays;
  for (const auto& [name, member] : members)
    arrays[name.substr(0, name.size() - 4)] = Attempt([&] { return ReadNpy(member); });
  return arrays;
}

}  // namespace onnx_resume
