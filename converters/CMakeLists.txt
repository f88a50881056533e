onnx_resume_library(converters)
protobuf_generate(TARGET onnx_resume_converters PROTOS containers/tensorflow.proto APPEND_PATH)
target_include_directories(onnx_resume_converters SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(onnx_resume_converters
  PUBLIC onnx_resume_onnx_ext
  PRIVATE HDF5::HDF5 hdf5::hdf5_hl ${ZIP_LIBRARY} ${ZLIB_NG_LIBRARY} Crc32c::crc32c Snappy::snappy protobuf::libprotobuf)
