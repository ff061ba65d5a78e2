# Each folder of bindings/ is an extension module, costep._FOLDER. A development
# build puts the modules into the source package, which then imports in place.

# PyPI's PyTorch bundles the pybind11 that it was built with; conda's does not.
if(NOT EXISTS "${LibTorch_INCLUDE_DIR}/pybind11/pybind11.h")
  find_path(PYBIND11_INCLUDE_DIR pybind11/pybind11.h)
  if(NOT PYBIND11_INCLUDE_DIR)
    message(FATAL_ERROR "This PyTorch has no pybind11: conda install -c conda-forge pybind11")
  endif()
endif()

if(COSTEP_DEVELOP)
  set(package "${CMAKE_CURRENT_SOURCE_DIR}/costep")
  # The entry point that an installed package would have.
  set(info "${PROJECT_BINARY_DIR}/site/costep-${PROJECT_VERSION}.dist-info")
  file(CONFIGURE OUTPUT "${info}/METADATA"
       CONTENT "Metadata-Version: 2.1\nName: costep\nVersion: ${PROJECT_VERSION}\n")
  file(CONFIGURE OUTPUT "${info}/entry_points.txt"
       CONTENT "[torch.distributed.backends]\ncostep = costep._backend:register\n")
else()
  set(package "${CMAKE_CURRENT_BINARY_DIR}/costep")
endif()
configure_file(_build.py.in "${package}/_build.py")
install(FILES "${package}/_build.py" DESTINATION costep)

add_custom_target(python DEPENDS costep-run)
file(GLOB folders CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/bindings" bindings/*)
foreach(folder IN LISTS folders)
  file(GLOB sources CONFIGURE_DEPENDS "bindings/${folder}/*.cpp")
  if(NOT sources)
    continue()
  endif()
  Python_add_library(_${folder} MODULE WITH_SOABI ${sources})
  add_dependencies(python _${folder})
  set_target_properties(_${folder} PROPERTIES
    UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0
    CXX_VISIBILITY_PRESET hidden
    LIBRARY_OUTPUT_DIRECTORY "${package}"
    INSTALL_RPATH "$ORIGIN/lib;$ORIGIN/../torch/lib")
  target_include_directories(_${folder} PRIVATE "${CMAKE_CURRENT_SOURCE_DIR}")
  target_include_directories(_${folder} SYSTEM PRIVATE ${PYBIND11_INCLUDE_DIR})
  target_link_libraries(_${folder} PRIVATE costep_private "${LibTorch_LIBRARY_DIR}/libtorch_python.so")
  install(TARGETS _${folder} DESTINATION costep)
endforeach()
