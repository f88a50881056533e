#include <hdf5.h>

#include "converters/containers/hdf5.h"
#include "converters/containers/hdf5_handle.h"

namespace onnx_resume {
namespace {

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

absl::StatusOr<Bytes> WriteHdf5(const std::vector<NamedTensor>& datasets) {
  H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
  return Catching([&] {
    const Hdf5Handle access(H5Pcreate(H5P_FILE_ACCESS));
    H5Pset_fapl_core(access, size_t{1} << 20, /*backing_store=*/false);
    H5Pset_libver_bounds(access, H5F_LIBVER_EARLIEST, H5F_LIBVER_V18);
    const Hdf5Handle file(H5Fcreate("weights", H5F_ACC_TRUNC, H5P_DEFAULT, access));
    const Hdf5Handle links(H5Pcreate(H5P_LINK_CREATE));
    H5Pset_create_intermediate_group(links, 1);
    const Hdf5Handle creation(H5Pcreate(H5P_DATASET_CREATE));
    H5Pset_obj_track_times(creation, false);
    for (const auto& [path, stored] : datasets) {
      const Tensor tensor = AsWritten(stored);
      const std::vector<hsize_t> extents(tensor.shape().begin(), tensor.shape().end());
      const Hdf5Handle space(H5Screate_simple(static_cast<int>(extents.size()), extents.data(), nullptr));
      const Hdf5Handle dataset(
          H5Dcreate2(file, path.c_str(), TypeOf(tensor.dtype()), space, links, creation, H5P_DEFAULT));
      if (tensor.count() > 0)
        CheckedHdf5(H5Dwrite(dataset, TypeOf(tensor.dtype()), H5S_ALL, H5S_ALL, H5P_DEFAULT,
                             tensor.Contiguous().view().data()));
    }
    CheckedHdf5(H5Fflush(file, H5F_SCOPE_GLOBAL));
    std::string image(CheckedHdf5(H5Fget_file_image(file, nullptr, 0)), '\0');
    CheckedHdf5(H5Fget_file_image(file, image.data(), image.size()));
    return Bytes(std::move(image));
  });
}

}  // namespace onnx_resume
