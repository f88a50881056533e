onnx_resume_library(plugin)
target_link_libraries(plugin PUBLIC converters PRIVATE onnxruntime::onnxruntime indicators::indicators)
# ONNX Runtime's target leaves out the folder that its headers are in.
find_path(ONNXRUNTIME_HEADERS onnxruntime_cxx_api.h PATH_SUFFIXES onnxruntime onnxruntime/core/session REQUIRED)
target_include_directories(plugin SYSTEM PRIVATE ${ONNXRUNTIME_HEADERS})

add_executable(onnx-resume command/main.cc)
target_compile_definitions(onnx-resume PRIVATE ONNX_RESUME_VERSION="${PROJECT_VERSION}")
target_link_libraries(onnx-resume PRIVATE plugin CLI11::CLI11)
