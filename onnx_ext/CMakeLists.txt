onnx_resume_library(onnx_ext)
target_link_libraries(onnx_ext
  PUBLIC optimizers absl::flat_hash_set
  PRIVATE ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf ${XXHASH_LIBRARY})
