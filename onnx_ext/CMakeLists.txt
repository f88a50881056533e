onnx_resume_library(onnx_ext)
target_link_libraries(onnx_resume_onnx_ext
  PUBLIC onnx_resume_optimizers absl::flat_hash_set
  PRIVATE ${MD_LIBRARY} ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf ${XXHASH_LIBRARY})
