// The HDF5 library's results and identifiers.
#pragma once

#include <hdf5.h>

#include <mutex>

#include "base/refusal.h"

namespace onnx_resume {

// The library is not built for threads, so whoever calls it holds this.
inline std::mutex& Hdf5Library() {
  static std::mutex mutex;
  [[maybe_unused]] static const bool prepared = [] {
    // A damaged file can leave it in a state that its cleanup would complain about.
    H5dont_atexit();
    H5Eset_auto2(H5E_DEFAULT, nullptr, nullptr);
    // A filter plugin would be code that the file chooses.
    return H5PLset_loading_state(0) >= 0;
  }();
  return mutex;
}

[[noreturn]] inline void RefuseDamagedHdf5() {
  Refuse(Corrupt("the HDF5 data is cut short or damaged. Copy or save the file again."));
}

template <typename Result>
Result CheckedHdf5(Result result) {
  if (result < 0) RefuseDamagedHdf5();
  return result;
}

class Hdf5Handle {
 public:
  explicit Hdf5Handle(hid_t id) : id_(CheckedHdf5(id)) {}
  Hdf5Handle(const Hdf5Handle&) = delete;
  ~Hdf5Handle() { H5Idec_ref(id_); }
  operator hid_t() const { return id_; }  // NOLINT(google-explicit-constructor)

 private:
  hid_t id_;
};

}  // namespace onnx_resume
