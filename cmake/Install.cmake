# Installs the library, its headers, the launcher and the CMake package. In a
# wheel all but the launcher lie inside the Python package.

include(CMakePackageConfigHelpers)

# `torch_hint` is where the package file looks for LibTorch, after the user's
# CMAKE_PREFIX_PATH.
if(SKBUILD)
  set(CMAKE_INSTALL_BINDIR "${SKBUILD_SCRIPTS_DIR}")
  set(CMAKE_INSTALL_LIBDIR costep/lib)
  set(CMAKE_INSTALL_INCLUDEDIR costep/include)
  set(torch_hint "\${PACKAGE_PREFIX_DIR}/torch/lib")
  # pip may have built against a copy of PyTorch that it then deletes.
  set(rpath "$ORIGIN/../../torch/lib")
  foreach(library IN LISTS COSTEP_RPC_LIBRARIES)
    cmake_path(GET library PARENT_PATH folder)
    if(NOT folder IN_LIST CMAKE_CXX_IMPLICIT_LINK_DIRECTORIES)
      list(APPEND rpath "${folder}")
    endif()
  endforeach()
  set_target_properties(costep PROPERTIES INSTALL_RPATH "${rpath}")
else()
  set(torch_hint "${LibTorch_LIBRARY_DIR}")
  set_target_properties(costep PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON)
endif()
include(GNUInstallDirs)
set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/costep")

install(TARGETS costep EXPORT costepTargets INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
# A project that has costep as a subdirectory may not have built these two.
install(TARGETS costep-run OPTIONAL)
if(TARGET costep_cuda)
  install(TARGETS costep_cuda DESTINATION "${CMAKE_INSTALL_LIBDIR}" OPTIONAL)
endif()
install(EXPORT costepTargets NAMESPACE costep:: DESTINATION "${package_dir}")

install(DIRECTORY include/costep TYPE INCLUDE)

configure_package_config_file(cmake/costepConfig.cmake.in costepConfig.cmake
                              INSTALL_DESTINATION "${package_dir}")
write_basic_package_version_file(costepConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/FindLibTorch.cmake "${PROJECT_BINARY_DIR}/costepConfig.cmake"
              "${PROJECT_BINARY_DIR}/costepConfigVersion.cmake"
        DESTINATION "${package_dir}")
