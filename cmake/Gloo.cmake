# Lets gloo.cpp include ProcessGroupGloo.hpp where LibTorch ships no Gloo headers.

if(NOT EXISTS "${LibTorch_INCLUDE_DIR}/gloo/context.h")
  set(stand_ins "${PROJECT_BINARY_DIR}/gloo_stand_ins")
  foreach(header algorithm common/error context rendezvous/store transport/device)
    file(CONFIGURE OUTPUT "${stand_ins}/gloo/${header}.h" CONTENT "")
  endforeach()
  set_source_files_properties(src/costep/comm/network/gloo.cpp PROPERTIES
    COMPILE_DEFINITIONS COSTEP_GLOO_STAND_INS INCLUDE_DIRECTORIES "${stand_ins}")
endif()
