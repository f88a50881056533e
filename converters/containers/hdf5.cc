#include "converters/containers/hdf5.h"

#include <absl/strings/str_split.h>
#include <hdf5.h>
#include <hdf5_hl.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "base/limits.h"
#include "converters/containers/archive.h"
#include "converters/containers/hdf5_handle.h"
#include "converters/containers/hdf5_strings.h"
#include "converters/containers/pickle.h"

namespace onnx_resume {
namespace {

DType DTypeFromHdf5(hid_t type) {
  const size_t bits = 8 * H5Tget_size(type);
  switch (H5Tget_class(type)) {
    case H5T_FLOAT: return DTypeFromName(absl::StrCat("float", bits));
    case H5T_INTEGER: return DTypeFromName(absl::StrCat(H5Tget_sign(type) == H5T_SGN_NONE ? "uint" : "int", bits));
    case H5T_ENUM: return bits == 8 ? DType::kBool : DType::kUnknown;
    // How h5py stores NumPy's bfloat16.
    case H5T_OPAQUE: return bits == 16 ? DType::kBFloat16 : DType::kUnknown;
    default: return DType::kUnknown;
  }
}

// A block of the user's own may come first, of 512 bytes or twice that and so on.
std::optional<size_t> StartOfHdf5(std::string_view bytes) {
  for (size_t start = 0; start < bytes.size(); start = std::max<size_t>(2 * start, 512)) {
    if (bytes.substr(start).starts_with("\x89HDF\r\n\x1a\n")) return start;
  }
  return std::nullopt;
}

class Reader {
 public:
  explicit Reader(const Bytes& bytes) : bytes_(bytes), strings_(bytes), expansion_(bytes.size()) {}

  Hdf5Node Read(hid_t parent, const std::string& name, int depth) {
    if (depth > limits::kHdf5Depth)
      Refuse(Invalid("the HDF5 file is nested more than ", limits::kHdf5Depth, " deep, which is the limit."));
    if (++opened_ % 32 == 0) bytes_.Release(bytes_.view());
    const Hdf5Handle object(H5Oopen(parent, name.c_str(), H5P_DEFAULT));
    Hdf5Node node{name};
    H5O_info2_t object_facts;
    CheckedHdf5(H5Oget_info3(object, &object_facts, H5O_INFO_BASIC | H5O_INFO_NUM_ATTRS));
    for (hsize_t i = 0; i < object_facts.num_attrs; ++i) ReadAttribute(object, i, node);
    if (object_facts.type == H5O_TYPE_DATASET)
      node.tensor = At("the dataset " + name, [&] { return ReadDataset(object); });
    if (object_facts.type != H5O_TYPE_GROUP) return node;

    if (!groups_.emplace(reinterpret_cast<const char*>(&object_facts.token), sizeof(object_facts.token)).second)
      Refuse(Unsupported("the group '", name, "' is linked in two places. Save the file without links."));
    H5G_info_t group_facts;
    CheckedHdf5(H5Gget_info(object, &group_facts));
    if ((entries_ += std::min<uint64_t>(group_facts.nlinks, INT32_MAX)) > limits::kEntries)
      Refuse(Invalid("the HDF5 file has more than ", limits::kEntries, " entries, which is the limit."));

    std::vector<std::pair<std::string, H5L_type_t>> links;
    const auto collect = [](hid_t, const char* link, const H5L_info2_t* facts, void* found) {
      static_cast<decltype(links)*>(found)->emplace_back(link, facts->type);
      return 0;
    };
    CheckedHdf5(H5Literate2(object, H5_INDEX_NAME, H5_ITER_INC, nullptr, collect, &links));
    for (const auto& [link, type] : links) {
      if (type != H5L_TYPE_HARD)
        Refuse(Unsupported("'", link, "' is a link, which is not followed. Save a self-contained file."));
      node.children.push_back(Read(object, link, depth + 1));
    }
    std::ranges::sort(node.children, {}, &Hdf5Node::name);
    return node;
  }

 private:
  void ReadAttribute(hid_t object, hsize_t index, Hdf5Node& node) {
    const Hdf5Handle attribute(
        H5Aopen_by_idx(object, ".", H5_INDEX_NAME, H5_ITER_INC, index, H5P_DEFAULT, H5P_DEFAULT));
    std::string name(CheckedHdf5(H5Aget_name(attribute, 0, nullptr)), '\0');
    H5Aget_name(attribute, name.size() + 1, name.data());
    std::vector<std::string>& texts = node.attributes[name];
    const Hdf5Handle type(H5Aget_type(attribute));
    const Hdf5Handle space(H5Aget_space(attribute));
    const size_t count = CheckedHdf5(H5Sget_simple_extent_npoints(space));
    const size_t width = H5Tget_size(type);
    if (H5Tget_class(type) != H5T_STRING || count == 0) return;
    if (width == 0 || count > bytes_.size() / width) RefuseDamagedHdf5();
    if (H5Tis_variable_str(type) > 0) {
      texts = strings_.Read(attribute, count);
    } else {
      std::string all(count * width, '\0');
      CheckedHdf5(H5Aread(attribute, type, all.data()));
      for (size_t i = 0; i < count; ++i) texts.emplace_back(&all[i * width], strnlen(&all[i * width], width));
    }
  }

  std::optional<Tensor> ReadDataset(hid_t dataset) {
    const Hdf5Handle type(H5Dget_type(dataset));
    const Hdf5Handle space(H5Dget_space(dataset));
    const Hdf5Handle properties(H5Dget_create_plist(dataset));
    if (H5Pget_external_count(properties) != 0 || H5Pget_layout(properties) == H5D_VIRTUAL) {
      Refuse(Unsupported("its data is in another file. Save a self-contained file."));
    }
    const DType dtype = DTypeFromHdf5(type);
    if (dtype == DType::kUnknown) return std::nullopt;
    std::vector<hsize_t> extents(CheckedHdf5(H5Sget_simple_extent_ndims(space)));
    H5Sget_simple_extent_dims(space, extents.data(), nullptr);
    const Shape shape(extents.begin(), extents.end());
    auto size = static_cast<double>(SizeOf(dtype));
    for (const hsize_t extent : extents) size *= static_cast<double>(extent);
    expansion_.Take(size);

    const bool big_endian = H5Tget_order(type) == H5T_ORDER_BE;
    if (const haddr_t offset = H5Dget_offset(dataset); offset != HADDR_UNDEF && !big_endian) {
      const Bytes data = bytes_.Slice(offset, static_cast<uint64_t>(size));
      // Looking at a counter should not read the whole file for its checksum. Any weight will.
      return Tensor::View(dtype, shape, shape.empty() ? Bytes(std::string(data.view())) : data);
    }
    // What has no storage would read as zeros, which nobody saved.
    H5D_space_status_t stored = H5D_SPACE_STATUS_ERROR;
    CheckedHdf5(H5Dget_space_status(dataset, &stored));
    if (size > 0 && stored != H5D_SPACE_STATUS_ALLOCATED) RefuseDamagedHdf5();
    const Hdf5Handle little_endian(H5Tcopy(type));
    if (big_endian) H5Tset_order(little_endian, H5T_ORDER_LE);
    std::string data(static_cast<size_t>(size), '\0');
    if (size > 0) CheckedHdf5(H5Dread(dataset, little_endian, H5S_ALL, H5S_ALL, H5P_DEFAULT, data.data()));
    return Tensor::View(dtype, shape, Bytes(std::move(data)));
  }

  const Bytes& bytes_;
  Hdf5Strings strings_;
  limits::Expansion expansion_;
  std::set<std::string> groups_;
  uint64_t entries_ = 0;
  uint64_t opened_ = 0;
};

}  // namespace

const Hdf5Node* Hdf5Node::Find(std::string_view path) const {
  const Hdf5Node* node = this;
  for (const std::string_view part : absl::StrSplit(path, '/', absl::SkipEmpty())) {
    const auto child = std::ranges::lower_bound(node->children, part, std::less<>(), &Hdf5Node::name);
    if (child == node->children.end() || child->name != part) return nullptr;
    node = &*child;
  }
  return node;
}

std::string Hdf5Node::Text(const std::string& attribute) const {
  const auto found = attributes.find(attribute);
  return found == attributes.end() || found->second.empty() ? "" : found->second[0];
}

bool LooksLikeHdf5(std::string_view bytes) {
  // These may hold an HDF5 file at any place.
  return !LooksLikeZip(bytes) && !LooksLikePickle(bytes) && StartOfHdf5(bytes);
}

Hdf5Node ReadHdf5(const Bytes& whole) {
  const size_t start = StartOfHdf5(whole.view()).value_or(0);
  const Bytes bytes = whole.Slice(start, whole.size() - start);
  const std::scoped_lock lock(Hdf5Library());
  const Hdf5Handle file(H5LTopen_file_image(const_cast<char*>(bytes.view().data()), bytes.size(),
                                            H5LT_FILE_IMAGE_DONT_COPY | H5LT_FILE_IMAGE_DONT_RELEASE));
  return Reader(bytes).Read(file, "/", 0);
}

}  // namespace onnx_resume
