# A host sees DLPack's header, and not the rest of the folder that it lies in.
configure_file(${DLPACK_HEADERS}/dlpack/dlpack.h ${PROJECT_BINARY_DIR}/include/dlpack/dlpack.h COPYONLY)
math(EXPR abi_version "${PROJECT_VERSION_MAJOR} + 1")

# Only the C interface is visible, so a host's own protobuf or Abseil stays apart from ours.
function(onnx_resume_shared_library target export_name)
  add_library(${target} SHARED ${ARGN})
  add_library(onnx_resume::${export_name} ALIAS ${target})
  target_link_libraries(${target} PRIVATE onnx_resume_api)
  target_link_options(${target} PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/api/exported.map
    LINKER:--as-needed LINKER:--gc-sections LINKER:--no-undefined)
  # It stays whole until the process is gone: its handlers for signals and forks cannot be taken back.
  target_link_options(${target} PRIVATE LINKER:-z,nodelete LINKER:--wrap=__cxa_atexit)
  target_include_directories(${target} INTERFACE
    $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>)
  set_target_properties(${target} PROPERTIES
    EXPORT_NAME ${export_name} SOVERSION ${abi_version} LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
endfunction()

onnx_resume_library(api OBJECT ONLY "^(api/[^/]*$|host/|outputs/)")
target_link_libraries(onnx_resume_api PUBLIC onnx_resume_converters)
target_compile_definitions(onnx_resume_api
  PUBLIC ONNX_RESUME_VERSION="${PROJECT_VERSION}" PRIVATE ONNX_RESUME_SONAME=${abi_version})

onnx_resume_shared_library(onnx_resume_lite lite api/lite/initialization.cc)
if(ONNX_RESUME_LITE_ONLY)
  return()
endif()

onnx_resume_library(plugin ONLY "^(command|report|trainer)/" EXCEPT "/main\\.cc$")
target_link_libraries(onnx_resume_plugin
  PUBLIC onnx_resume_converters onnx_resume_containers
  PRIVATE onnxruntime::onnxruntime indicators::indicators CLI11::CLI11 DNNL::dnnl)
set_source_files_properties(
  trainer/operators/elementwise.cc trainer/operators/lstm.cc trainer/operators/pooling.cc trainer/operators/rows.cc
  PROPERTIES COMPILE_OPTIONS "${ONNX_RESUME_HOT_OPTIONS}" SKIP_UNITY_BUILD_INCLUSION ON)
# ONNX Runtime's target leaves out the folder that its headers are in.
find_path(ONNXRUNTIME_HEADERS onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
target_include_directories(onnx_resume_plugin SYSTEM PRIVATE ${ONNXRUNTIME_HEADERS})
target_compile_definitions(onnx_resume_plugin PUBLIC ONNX_RESUME_VERSION="${PROJECT_VERSION}")

file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} api/full/*.cc)
onnx_resume_shared_library(onnx_resume onnx_resume ${sources})
onnx_resume_unite_folders(onnx_resume)
target_link_libraries(onnx_resume PRIVATE onnx_resume_plugin)

add_executable(onnx-resume command/main.cc)
target_include_directories(onnx-resume PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(onnx-resume PRIVATE onnx_resume)
