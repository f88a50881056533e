onnx_resume_library(base)
target_link_libraries(onnx_resume_base
  PUBLIC absl::status absl::statusor absl::strings absl::str_format absl::flat_hash_map nlohmann_json::nlohmann_json
  PRIVATE Eigen3::Eigen Threads::Threads utf8_range::utf8_validity ${XXHASH_LIBRARY} ${CMAKE_DL_LIBS})
# Results must not depend on whether the processor fuses a multiply and an add.
target_compile_options(onnx_resume_base PRIVATE -ffp-contract=off)
set_source_files_properties(json.cc strided.cc tensor.cc
  PROPERTIES COMPILE_OPTIONS "${ONNX_RESUME_HOT_OPTIONS}" SKIP_UNITY_BUILD_INCLUSION ON)
