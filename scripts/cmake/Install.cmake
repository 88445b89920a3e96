# What `cmake --install` puts in place. The Python package has a component of its own, in python/.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS ebbtide_program RUNTIME COMPONENT cpp)
if(NOT TARGET ebbtide_torch)
  return()
endif()

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/Ebbtide")
set_target_properties(ebbtide_torch PROPERTIES EXPORT_NAME torch)
install(TARGETS ebbtide_torch EXPORT EbbtideTargets LIBRARY COMPONENT cpp
  INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(DIRECTORY planner/include/ runtime/include/ torch_ext/include/ TYPE INCLUDE COMPONENT cpp)
install(EXPORT EbbtideTargets NAMESPACE Ebbtide:: DESTINATION "${package_dir}" COMPONENT cpp)

configure_file(scripts/cmake/EbbtideConfig.cmake.in package/EbbtideConfig.cmake @ONLY)
write_basic_package_version_file(package/EbbtideConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES scripts/cmake/LibTorch.cmake scripts/cmake/find_torch.py
  "${Ebbtide_BINARY_DIR}/package/EbbtideConfig.cmake"
  "${Ebbtide_BINARY_DIR}/package/EbbtideConfigVersion.cmake"
  DESTINATION "${package_dir}" COMPONENT cpp)
