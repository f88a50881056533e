# Four fifths of a file's compile time goes to the headers that all files share, so each folder is compiled as one unit.
# A name in an anonymous namespace must therefore be unique in its folder.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()

function(onnx_resume_unite_folders target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER "in/${folder}" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()

# The static library onnx_resume_NAME, of the sources in this folder and below it.
function(onnx_resume_library name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cc)
  list(FILTER sources EXCLUDE REGEX "/(main|api)\\.cc$")
  add_library(onnx_resume_${name} STATIC ${sources})
  target_include_directories(onnx_resume_${name} PUBLIC ${PROJECT_SOURCE_DIR})
  onnx_resume_unite_folders(onnx_resume_${name})
endfunction()
