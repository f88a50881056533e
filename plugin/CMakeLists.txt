onnx_resume_library(plugin)
target_link_libraries(onnx_resume_plugin PUBLIC onnx_resume_converters PRIVATE onnxruntime::onnxruntime indicators::indicators CLI11::CLI11)
# ONNX Runtime's target leaves out the folder that its headers are in.
find_path(ONNXRUNTIME_HEADERS onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
target_include_directories(onnx_resume_plugin SYSTEM PRIVATE ${ONNXRUNTIME_HEADERS})
target_compile_definitions(onnx_resume_plugin PUBLIC ONNX_RESUME_VERSION="${PROJECT_VERSION}")

# Only the C interface is visible, so a host's own protobuf or Abseil stays apart from ours.
add_library(onnx_resume SHARED api/api.cc)
target_link_libraries(onnx_resume PRIVATE onnx_resume_plugin)
target_link_options(onnx_resume PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/api/exported.map LINKER:--as-needed)
# It stays whole until the process is gone: its handlers for signals and forks cannot be taken back.
target_link_options(onnx_resume PRIVATE LINKER:-z,nodelete LINKER:--wrap=__cxa_atexit)
target_include_directories(onnx_resume INTERFACE $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)
add_library(onnx_resume::onnx_resume ALIAS onnx_resume)
set_target_properties(onnx_resume PROPERTIES SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)

add_executable(onnx-resume command/main.cc)
target_include_directories(onnx-resume PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(onnx-resume PRIVATE onnx_resume)

# The installed library finds its dependencies where they were at build time. The wheel carries them instead.
set_target_properties(onnx_resume PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
set_target_properties(onnx-resume PROPERTIES INSTALL_RPATH $ORIGIN/../lib)
install(TARGETS onnx_resume EXPORT package LIBRARY DESTINATION lib)
install(TARGETS onnx-resume RUNTIME DESTINATION bin)
install(FILES include/onnx_resume.h DESTINATION include)
install(FILES ${DLPACK_HEADERS}/dlpack/dlpack.h DESTINATION include/dlpack)
install(EXPORT package FILE onnx_resumeConfig.cmake NAMESPACE onnx_resume:: DESTINATION lib/cmake/onnx_resume)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(onnx_resumeConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/onnx_resumeConfigVersion.cmake DESTINATION lib/cmake/onnx_resume)
