#include "converters/containers/npz.h"

#include <algorithm>
#include <cstring>

#include "base/python_literal.h"
#include "converters/containers/archive.h"

namespace onnx_resume {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

// "<f4", "f4" or "float32".
DType DTypeFromDescr(std::string_view descr) {
  static const std::map<char, std::string> kinds = {{'f', "float"}, {'i', "int"}, {'u', "uint"}};
  if (descr.find_first_of("<>=|") == 0) descr.remove_prefix(1);
  if (descr == "b1" || descr == "?") return DType::kBool;
  if (descr.size() != 2 || !kinds.contains(descr[0])) return DTypeFromName(descr);
  return DTypeFromName(absl::StrCat(kinds.at(descr[0]), 8 * (descr[1] - '0')));
}

// Such as {'descr': '<f4', 'fortran_order': False, 'shape': (3, 2), }.
Json ReadNpyHeader(std::string_view text) {
  constexpr size_t kLongest = 65'535;
  Json header = text.size() <= kLongest ? ParsePythonLiteral(text).value_or(Json()) : Json();
  const Json& shape = Member(header, "shape");
  if (header.size() == 3 && header.contains("descr") && Member(header, "fortran_order").is_boolean() &&
      shape.is_array() && std::ranges::all_of(shape, &Json::is_number_integer))
    return header;
  Refuse(Corrupt("its header is not a dict of descr, fortran_order and shape. Save it again with numpy.savez."));
}

Bytes Swapped(const Bytes& data, size_t width) {
  const auto produce = [&](ChunkSink sink) {
    data.ForEachChunk([&](std::string_view chunk) {
      std::string swapped(chunk);
      for (size_t i = 0; i + width <= swapped.size(); i += width) std::reverse(&swapped[i], &swapped[i] + width);
      sink(swapped);
    });
  };
  constexpr size_t kLargestInMemory = size_t{32} << 20;
  if (data.size() > kLargestInMemory) return Bytes::Spill(produce);
  std::string all;
  produce([&](std::string_view chunk) { all += chunk; });
  return Bytes(std::move(all));
}

}  // namespace

Tensor ReadNpy(const Bytes& bytes) {
  const std::string_view view = bytes.view();
  if (view.size() < 12 || !view.starts_with(kMagic)) Refuse(Corrupt("it is not a NumPy array"));
  const size_t count_width = view[6] == 1 ? 2 : 4;
  uint32_t header_size = 0;
  std::memcpy(&header_size, view.data() + 8, count_width);
  const Json header = ReadNpyHeader(bytes.Slice(8 + count_width, header_size).view());

  const std::string descr = header["descr"].is_string() ? TextMember(header, "descr") : DumpJson(header["descr"]);
  const DType dtype = DTypeFromDescr(descr);
  if (dtype == DType::kUnknown)
    Refuse(Invalid("its type '", descr.substr(0, 40), "' is not numeric. Convert it with astype."));
  const auto shape = header["shape"].get<Shape>();
  const size_t start = 8 + count_width + header_size;
  Bytes data = bytes.Slice(start, bytes.size() - start);
  Tensor::View(dtype, shape, data);  // Checks the size before any byte is swapped.

  if (descr[0] == '>') data = Swapped(data, SizeOf(dtype));
  Ints strides;
  if (header["fortran_order"] == true) {
    for (int64_t stride = 1; const int64_t extent : shape) strides.push_back(std::exchange(stride, stride * extent));
  }
  return Tensor::View(dtype, shape, data, strides);
}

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
