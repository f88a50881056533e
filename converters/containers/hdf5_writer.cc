#include "converters/containers/hdf5_writer.h"

#include <hdf5.h>

#include "converters/containers/hdf5_handle.h"

namespace onnx_resume {
namespace {

using Structure = Hdf5Image::Structure;

// A file driver that keeps what the library writes in a Structure.
struct OpenFile : H5FD_t {
  Structure* structure;
};

Structure& StructureOf(const H5FD_t* file) { return *static_cast<const OpenFile*>(file)->structure; }

H5FD_class_t StructureDriver() {
  H5FD_class_t driver{.version = H5FD_CLASS_VERSION,
                      .value = H5_VFD_RESERVED,
                      .name = "structure",
                      .maxaddr = INT64_MAX,
                      .fc_degree = H5F_CLOSE_STRONG,
                      .fapl_size = sizeof(Structure*)};
  driver.open = [](const char*, unsigned, hid_t access, haddr_t) -> H5FD_t* {
    return new OpenFile{{}, *static_cast<Structure* const*>(H5Pget_driver_info(access))};
  };
  driver.close = [](H5FD_t* file) {
    delete static_cast<OpenFile*>(file);
    return 0;
  };
  driver.get_eof = driver.get_eoa = [](const H5FD_t* file, H5FD_mem_t) -> haddr_t { return StructureOf(file).size; };
  driver.set_eoa = [](H5FD_t* file, H5FD_mem_t, haddr_t end) {
    StructureOf(file).size = end;
    return 0;
  };
  driver.read = [](H5FD_t* file, H5FD_mem_t, hid_t, haddr_t offset, size_t length, void* bytes) {
    StructureOf(file).Read(offset, length).copy(static_cast<char*>(bytes), length);
    return 0;
  };
  driver.write = [](H5FD_t* file, H5FD_mem_t, hid_t, haddr_t offset, size_t length, const void* bytes) {
    StructureOf(file).Write(offset, {static_cast<const char*>(bytes), length});
    return 0;
  };
  return driver;
}

hid_t TypeOf(DType dtype) {
  if (dtype == DType::kFloat64) return H5T_IEEE_F64LE;
  if (dtype == DType::kFloat16) return H5T_IEEE_F16LE;
  return IsFloat(dtype) ? H5T_IEEE_F32LE : H5T_STD_I64LE;
}

// HDF5 has no bfloat16 that h5py reads.
Tensor AsWritten(const Tensor& tensor) {
  const DType dtype = tensor.dtype();
  return tensor.Cast(!IsFloat(dtype) ? DType::kInt64 : dtype == DType::kBFloat16 ? DType::kFloat32 : dtype);
}

}  // namespace

std::string Structure::Read(uint64_t offset, uint64_t length) const {
  std::string bytes;
  for (auto page = offset / kPage; page * kPage < offset + length; ++page) {
    const auto found = pages.find(page);
    bytes += found == pages.end() ? std::string(kPage, '\0') : std::string(found->second.data(), kPage);
  }
  return length == 0 ? "" : bytes.substr(offset % kPage, length);
}

void Structure::Write(uint64_t offset, std::string_view bytes) {
  while (!bytes.empty()) {
    const size_t copied = bytes.copy(&pages[offset / kPage][offset % kPage], kPage - offset % kPage);
    bytes.remove_prefix(copied);
    offset += copied;
  }
}

Hdf5Image::Hdf5Image(const std::vector<NamedTensor>& datasets) {
  const std::scoped_lock lock(Hdf5Library());
  const H5FD_class_t callbacks = StructureDriver();
  const Hdf5Handle driver(H5FDregister(&callbacks));
  const Hdf5Handle access(H5Pcreate(H5P_FILE_ACCESS));
  const Structure* structure = &structure_;
  CheckedHdf5(H5Pset_driver(access, driver, static_cast<const void*>(&structure)));
  H5Pset_libver_bounds(access, H5F_LIBVER_EARLIEST, H5F_LIBVER_V18);
  const Hdf5Handle file(H5Fcreate("weights", H5F_ACC_TRUNC, H5P_DEFAULT, access));
  const Hdf5Handle links(H5Pcreate(H5P_LINK_CREATE));
  H5Pset_create_intermediate_group(links, 1);
  const Hdf5Handle creation(H5Pcreate(H5P_DATASET_CREATE));
  H5Pset_obj_track_times(creation, false);
  H5Pset_alloc_time(creation, H5D_ALLOC_TIME_EARLY);
  H5Pset_fill_time(creation, H5D_FILL_TIME_NEVER);
  for (const auto& [path, stored] : datasets) {
    const Tensor tensor = AsWritten(stored);
    const std::vector<hsize_t> extents(tensor.shape().begin(), tensor.shape().end());
    const Hdf5Handle space(H5Screate_simple(static_cast<int>(extents.size()), extents.data(), nullptr));
    const Hdf5Handle dataset(
        H5Dcreate2(file, path.c_str(), TypeOf(tensor.dtype()), space, links, creation, H5P_DEFAULT));
    if (tensor.count() > 0) tensors_[CheckedHdf5(static_cast<int64_t>(H5Dget_offset(dataset)))] = tensor;
  }
}

void Hdf5Image::ForEachChunk(ChunkSink sink) const {
  uint64_t done = 0;
  for (const auto& [offset, tensor] : tensors_) {
    sink(structure_.Read(done, offset - done));
    tensor.ForEachChunk(sink);
    done = offset + tensor.byte_size();
  }
  return sink(structure_.Read(done, size() - done));
}

}  // namespace onnx_resume
