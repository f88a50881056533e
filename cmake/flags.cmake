# The assertions turn an index out of range into a stop, where it would otherwise become a wrong number.
add_compile_definitions(_GLIBCXX_ASSERTIONS)
add_compile_definitions($<$<BOOL:${ONNX_RESUME_PORTABLE}>:ONNX_RESUME_PORTABLE>)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
# The lite library keeps only the functions that its calls reach.
add_compile_options(-ffunction-sections -fdata-sections)

# Most of the code describes graphs, and gains nothing from more than -O1. Any level that the user names holds for all.
if(CMAKE_BUILD_TYPE STREQUAL "Release" AND NOT " ${CMAKE_CXX_FLAGS} ${CMAKE_CXX_FLAGS_RELEASE}" MATCHES " -O")
  add_compile_options(-O1)
  set(ONNX_RESUME_HOT_OPTIONS -O3)
endif()

if(ONNX_RESUME_SANITIZE)
  add_compile_options(-fsanitize=${ONNX_RESUME_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  # With these, GCC cannot compare a function's address at compile time, as Abseil's hash tables do.
  add_compile_options($<$<CXX_COMPILER_ID:GNU>:-fno-sanitize=null,nonnull-attribute,returns-nonnull-attribute>)
  if(ONNX_RESUME_SANITIZE MATCHES thread)
    # It warns of the fences in Eigen's thread pool.
    add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  endif()
  add_link_options(-fsanitize=${ONNX_RESUME_SANITIZE})
  add_compile_options(-include${CMAKE_CURRENT_LIST_DIR}/plain_libraries.h)
endif()
