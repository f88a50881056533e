cmake_minimum_required(VERSION 3.20)
project(cpp_and_pytorch CXX)

set(CMAKE_CXX_STANDARD 20)
if(NOT TARGET onnx_resume::onnx_resume)
  find_package(onnx_resume 0.1 CONFIG REQUIRED)
endif()
find_package(Eigen3 CONFIG REQUIRED)

add_executable(two_layers main.cc)
target_link_libraries(two_layers PRIVATE onnx_resume::onnx_resume Eigen3::Eigen)
