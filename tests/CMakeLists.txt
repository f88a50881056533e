find_package(Catch2 CONFIG REQUIRED)
include(Catch)

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} base/*.cc optimizers/*.cc onnx_ext/*.cc converters/*.cc)
add_executable(unit_tests ${sources} fuzz/targets.cc fuzz/seeded_test.cc)
onnx_resume_unite_folders(unit_tests)
target_compile_definitions(unit_tests PRIVATE ONNX_RESUME_CORPUS="${CMAKE_CURRENT_SOURCE_DIR}/fuzz/corpus")
target_link_libraries(unit_tests PRIVATE onnx_resume_plugin ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf Catch2::Catch2WithMain)
catch_discover_tests(unit_tests)

# These see only what a host sees.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} plugin/*.cc)
add_executable(api_tests ${sources})
onnx_resume_unite_folders(api_tests)
target_include_directories(api_tests PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(api_tests PRIVATE onnx_resume Eigen3::Eigen ONNX::onnx ONNX::onnx_proto protobuf::libprotobuf Catch2::Catch2WithMain)
catch_discover_tests(api_tests)

add_library(faults MODULE support/faults.cc)
target_link_libraries(faults PRIVATE ${CMAKE_DL_LIBS})

add_executable(host support/host.cc)
target_link_libraries(host PRIVATE onnx_resume Threads::Threads)

add_executable(bench_kernel bench/kernel.cc)
target_link_libraries(bench_kernel PRIVATE onnx_resume_optimizers)
