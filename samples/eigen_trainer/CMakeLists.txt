cmake_minimum_required(VERSION 3.20)
project(eigen_trainer CXX)

set(CMAKE_CXX_STANDARD 20)
if(NOT TARGET onnx_resume::onnx_resume)
  find_package(onnx_resume 0.1 CONFIG REQUIRED)
endif()
find_package(Eigen3 CONFIG REQUIRED)

# For the command's --plugin.
add_library(qhm_plugin MODULE plugin.cc)
target_link_libraries(qhm_plugin PRIVATE onnx_resume::onnx_resume)

# Saving and restoring need neither ONNX Runtime nor HDF5.
add_executable(eigen_trainer main.cc plugin.cc)
target_link_libraries(eigen_trainer PRIVATE onnx_resume::lite Eigen3::Eigen)
