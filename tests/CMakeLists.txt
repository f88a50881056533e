find_package(Catch2 CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS optimizers/*.cc onnx_ext/*.cc converters/*.cc)
add_executable(unit_tests ${sources})
target_link_libraries(unit_tests PRIVATE plugin Catch2::Catch2WithMain)

add_executable(bench_kernel bench/kernel.cc)
target_link_libraries(bench_kernel PRIVATE optimizers)
