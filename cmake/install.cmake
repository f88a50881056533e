# The installed package: libraries, command, headers, and files for CMake and pkg-config. It can be moved.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(libraries onnx_resume_lite)
set(command "")
if(NOT ONNX_RESUME_LITE_ONLY)
  list(APPEND libraries onnx_resume)
  file(RELATIVE_PATH to_libraries ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_target_properties(onnx-resume PROPERTIES INSTALL_RPATH $ORIGIN/${to_libraries})
  install(TARGETS onnx-resume)
  set(command ${CMAKE_INSTALL_BINDIR}/onnx-resume)
endif()
install(TARGETS ${libraries} EXPORT package INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY plugin/include/ ${PROJECT_BINARY_DIR}/include/ TYPE INCLUDE)

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/onnx_resume)
install(EXPORT package FILE onnx_resumeConfig.cmake NAMESPACE onnx_resume:: DESTINATION ${package_folder})
# Only a new major version has a new ABI.
write_basic_package_version_file(onnx_resumeConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${PROJECT_BINARY_DIR}/onnx_resumeConfigVersion.cmake DESTINATION ${package_folder})

file(RELATIVE_PATH to_headers ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
set(built "")
foreach(library IN LISTS libraries)
  configure_file(cmake/library.pc.in ${library}.pc @ONLY)
  install(FILES ${PROJECT_BINARY_DIR}/${library}.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
  list(APPEND built $<TARGET_FILE:${library}>)
endforeach()

find_program(PATCHELF patchelf)
install(CODE "
  set(CMAKE_NM [[${CMAKE_NM}]])
  set(CMAKE_STRIP [[${CMAKE_STRIP}]])
  set(PATCHELF [[${PATCHELF}]])
  include([[${PROJECT_SOURCE_DIR}/cmake/seal.cmake]])
  onnx_resume_seal_installed([[${built}]] [[${CMAKE_INSTALL_LIBDIR}]] [[${command}]] [[$ORIGIN/${to_libraries}]])")
