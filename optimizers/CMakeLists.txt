onnx_resume_library(optimizers)
target_link_libraries(onnx_resume_optimizers PUBLIC onnx_resume_base PRIVATE Eigen3::Eigen Threads::Threads)
# Results must not depend on whether the processor fuses a multiply and an add.
target_compile_options(onnx_resume_optimizers PRIVATE -ffp-contract=off)
set_source_files_properties(kernel/array_ops.cc kernel/broadcast_loop.cc kernel/buffer.cc kernel/strip_machine.cc
  PROPERTIES COMPILE_OPTIONS "${ONNX_RESUME_HOT_OPTIONS}" SKIP_UNITY_BUILD_INCLUSION ON)
