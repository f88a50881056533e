# The containers that need a library of their own are apart, since the lite library has none of those.
set(with_libraries "^containers/(archive|bundle|hdf5.*|meta_graph|msgpack|training_checkpoint|zip_writer)\\.cc$")
onnx_resume_library(converters EXCEPT ${with_libraries})
target_link_libraries(onnx_resume_converters PUBLIC onnx_resume_onnx_ext)
if(ONNX_RESUME_LITE_ONLY)
  return()
endif()

onnx_resume_library(containers ONLY ${with_libraries})
protobuf_generate(TARGET onnx_resume_containers PROTOS containers/tensorflow.proto APPEND_PATH)
add_custom_command(OUTPUT training_checkpoint_generated.h DEPENDS containers/training_checkpoint.fbs
  COMMAND flatbuffers::flatc --cpp ${CMAKE_CURRENT_SOURCE_DIR}/containers/training_checkpoint.fbs)
target_sources(onnx_resume_containers PRIVATE training_checkpoint_generated.h)
target_compile_definitions(onnx_resume_containers PRIVATE MSGPACK_NO_BOOST)
target_include_directories(onnx_resume_containers SYSTEM PRIVATE ${MSGPACK_HEADERS})
target_include_directories(onnx_resume_containers SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(onnx_resume_containers
  PUBLIC onnx_resume_base
  PRIVATE HDF5::HDF5 hdf5::hdf5_hl ${ZIP_LIBRARY} ${ZLIB_NG_LIBRARY} Crc32c::crc32c Snappy::snappy protobuf::libprotobuf)
