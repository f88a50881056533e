cmake_minimum_required(VERSION 3.28)
project(onnx_resume VERSION 0.1.0 LANGUAGES C CXX)

option(ONNX_RESUME_TESTS "Build the unit tests and benchmarks" ON)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
# Most of the code describes graphs and is not hot. The files that are ask for -O3 themselves.
set(CMAKE_CXX_FLAGS_RELEASE "-O1 -DNDEBUG")
# The assertions turn an index out of range into a stop, where it would otherwise become a wrong number.
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)

find_package(absl CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(Crc32c CONFIG REQUIRED)
find_package(Eigen3 CONFIG REQUIRED)
find_package(HDF5 REQUIRED COMPONENTS C HL)
find_package(indicators CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
find_package(ONNX CONFIG REQUIRED)
find_package(onnxruntime CONFIG REQUIRED)
find_package(Protobuf CONFIG REQUIRED)
find_package(Snappy CONFIG REQUIRED)
find_package(Threads REQUIRED)
find_library(XXHASH_LIBRARY xxhash REQUIRED)
find_library(ZIP_LIBRARY zip REQUIRED)

# A static library of the sources in this folder and below it.
function(onnx_resume_library name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cc)
  list(FILTER sources EXCLUDE REGEX "/main\\.cc$")
  add_library(${name} STATIC ${sources})
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR})
  
endfunction()

add_subdirectory(optimizers)
add_subdirectory(onnx_ext)
add_subdirectory(converters)
add_subdirectory(plugin)
if(ONNX_RESUME_TESTS)
  add_subdirectory(tests)
endif()
