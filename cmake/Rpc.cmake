# RPC needs ZeroMQ and libsodium. Without them only src/costep/rpc/zeromq is left
# out, and starting an agent says what to install.

option(COSTEP_RPC "Build RPC if ZeroMQ and libsodium are found" ON)
find_path(ZeroMQ_INCLUDE_DIR zmq.h)
find_library(ZeroMQ_LIBRARY zmq)
find_path(Sodium_INCLUDE_DIR sodium.h)
find_library(Sodium_LIBRARY sodium)

set(rpc "${PROJECT_SOURCE_DIR}/src/costep/rpc")
if(COSTEP_RPC AND ZeroMQ_INCLUDE_DIR AND ZeroMQ_LIBRARY AND Sodium_INCLUDE_DIR AND Sodium_LIBRARY)
  set(COSTEP_RPC_LIBRARIES "${ZeroMQ_LIBRARY}" "${Sodium_LIBRARY}")
  function(use_zeromq target)
    if(TARGET ${target})
      target_include_directories(${target} SYSTEM PRIVATE "${ZeroMQ_INCLUDE_DIR}" "${Sodium_INCLUDE_DIR}")
      target_link_libraries(${target} PRIVATE ${COSTEP_RPC_LIBRARIES})
      set_source_files_properties("${rpc}/transport/availability.cpp"
        "${PROJECT_SOURCE_DIR}/tests/rpc/security_test.cpp" TARGET_DIRECTORY ${target}
        PROPERTIES COMPILE_DEFINITIONS COSTEP_HAS_ZEROMQ)
    endif()
  endfunction()
  use_zeromq(costep)
  cmake_language(DEFER CALL use_zeromq test_rpc)
else()
  message(STATUS "RPC needs ZeroMQ: sudo apt install libzmq3-dev libsodium-dev")
  file(GLOB sources "${rpc}/zeromq/*.cpp")
  set_source_files_properties(${sources} PROPERTIES HEADER_FILE_ONLY ON)
endif()
