#include "converters/containers/hdf5_strings.h"

#include "converters/containers/hdf5_handle.h"

namespace onnx_resume {
namespace {

// A string's place is its length in 4 bytes, its heap's address in 8, and its index there in 4.
constexpr size_t kPlaceBytes = 16;
// Of a heap and of each object in it. Both end in a size.
constexpr size_t kHeaderBytes = 16;

template <typename Number>
Number NumberAt(std::string_view bytes, size_t offset) {
  Number number = 0;
  bytes.copy(reinterpret_cast<char*>(&number), sizeof(number), offset);
  return number;
}

// A conversion that leaves the places as the file has them.
herr_t KeepPlaces(hid_t source, hid_t /*target*/, H5T_cdata_t* data, size_t /*count*/, size_t /*stride*/,
                  size_t /*background_stride*/, void* /*values*/, void* /*background*/, hid_t /*properties*/) {
  return data->command == H5T_CONV_INIT && H5Tget_size(source) != kPlaceBytes ? -1 : 0;
}

std::string PlacesOf(hid_t attribute, size_t count) {
  const Hdf5Handle type(H5Aget_type(attribute));
  const Hdf5Handle opaque(H5Tcreate(H5T_OPAQUE, kPlaceBytes));
  static const herr_t registered = H5Tregister(H5T_PERS_SOFT, "places", type, opaque, KeepPlaces);
  CheckedHdf5(registered);
  std::string places(count * kPlaceBytes, '\0');
  CheckedHdf5(H5Aread(attribute, opaque, places.data()));
  return places;
}

}  // namespace

const Hdf5Strings::Heap& Hdf5Strings::HeapAt(uint64_t address) {
  const auto [entry, is_new] = heaps_.try_emplace(address);
  if (!is_new) return entry->second;
  const std::string_view header = file_.Slice(address, kHeaderBytes).view();
  std::string_view heap = file_.Slice(address, NumberAt<uint64_t>(header, 8)).view();
  if (!header.starts_with("GCOL") || heap.size() < kHeaderBytes || heap.size() > allowance_) RefuseDamagedHdf5();
  allowance_ -= heap.size();
  // The index 0 is the free space at the end.
  for (heap.remove_prefix(kHeaderBytes); heap.size() >= kHeaderBytes && NumberAt<uint16_t>(heap, 0) != 0;) {
    const auto size = NumberAt<uint64_t>(heap, 8);
    if (size > heap.size() - kHeaderBytes) RefuseDamagedHdf5();
    entry->second[NumberAt<uint16_t>(heap, 0)] = heap.substr(kHeaderBytes, size);
    heap.remove_prefix(std::min(heap.size(), kHeaderBytes + (size + 7) / 8 * 8));
  }
  return entry->second;
}

std::vector<std::string> Hdf5Strings::Read(hid_t attribute, size_t count) {
  const std::string places = PlacesOf(attribute, count);
  std::vector<std::string> texts;
  for (size_t at = 0; at < places.size(); at += kPlaceBytes) {
    std::string& text = texts.emplace_back();
    const auto length = NumberAt<uint32_t>(places, at);
    if (length == 0) continue;
    const Heap& heap = HeapAt(NumberAt<uint64_t>(places, at + 4));
    const auto found = heap.find(NumberAt<uint32_t>(places, at + 12));
    if (found == heap.end() || found->second.size() != length || length > allowance_) RefuseDamagedHdf5();
    allowance_ -= length;
    text = found->second.substr(0, found->second.find('\0'));
  }
  return texts;
}

}  // namespace onnx_resume
