find_package(Catch2 CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS optimizers/*.cc onnx_ext/*.cc converters/*.cc)
add_executable(unit_tests ${sources} fuzz/targets.cc fuzz/seeded_test.cc)
set_source_files_properties(fuzz/seeded_test.cc PROPERTIES COMPILE_DEFINITIONS ONNX_RESUME_CORPUS="${CMAKE_CURRENT_SOURCE_DIR}/fuzz/corpus")
target_link_libraries(unit_tests PRIVATE plugin Catch2::Catch2WithMain)

add_library(faults MODULE support/faults.cc)
target_link_libraries(faults PRIVATE ${CMAKE_DL_LIBS})

add_executable(bench_kernel bench/kernel.cc)
target_link_libraries(bench_kernel PRIVATE optimizers)
