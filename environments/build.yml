# The C++ toolchain and libraries. The frameworks pin other Abseil and protobuf
# versions, so they live in environments of their own.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libonnx=1.22.0
  - libprotobuf=7.35.1
  - libabseil=20260526.0
  - onnxruntime-cpp=1.24.2=*cpu*
  - onednn=3.13.4=threadpool* # it runs on ONNX Runtime's threads
  - eigen=5.0.1
  - catch2=3.16.0
  - hdf5=2.2.0=nompi*
  - libzip=1.12.1
  - nlohmann_json=3.12.0
  - cli11=2.7.2
  - xxhash=0.8.3
  - libmd=1.1.0
  - indicators=2.3
  - flatbuffers=25.12.19
  - msgpack-cxx=7.0.0
  - snappy=1.2.2
  - libcrc32c=1.1.2
  - zlib-ng=2.3.3
  - dlpack=1.3
  - patchelf=0.19.2
  - cxx-compiler=2.0.0
  - gxx=15.3.0
  - sysroot_linux-64=2.28
  - cmake=4.4.4
  - ninja=1.13.2
  - ccache=4.14
  - clang-tools=22.1.0
  - clang-22=22.1.0 # the built-in headers that clang-tidy needs
