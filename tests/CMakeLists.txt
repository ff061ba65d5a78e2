# Each folder's sources form one GoogleTest program, test_FOLDER, compiled as a
# single unit because LibTorch's headers dominate the build time.

add_custom_target(tests DEPENDS costep-run)

# The simulated GPU: a Python module, and the library of its own kernels.
if(COSTEP_PYTHON)
  file(GLOB sources CONFIGURE_DEPENDS gpu/sim/*.cpp)
  add_library(costep_sim MODULE ${sources})
  set_target_properties(costep_sim PROPERTIES
    UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0 CXX_VISIBILITY_PRESET hidden
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
  set_source_files_properties(gpu/sim/kernels.cpp PROPERTIES
    SKIP_UNITY_BUILD_INCLUSION ON COMPILE_OPTIONS -O1)
  target_include_directories(costep_sim PRIVATE "${PROJECT_SOURCE_DIR}")
  target_include_directories(costep_sim SYSTEM PRIVATE ${PYBIND11_INCLUDE_DIR})
  target_compile_options(costep_sim PRIVATE -O0)
  target_link_libraries(costep_sim PRIVATE costep_private Python::Module)
endif()

find_package(GTest)
if(NOT GTest_FOUND)
  message(STATUS "The C++ tests need GoogleTest: sudo apt install libgtest-dev libgmock-dev")
  return()
endif()

if(COSTEP_SANITIZE STREQUAL thread)
  add_library(tsan_locks OBJECT tsan_locks.cpp)
  target_compile_features(tsan_locks PRIVATE cxx_std_20)
  target_compile_options(tsan_locks PRIVATE -O2 -fno-sanitize=thread)
  target_link_libraries(tsan_locks PRIVATE ${CMAKE_DL_LIBS})
  link_libraries(tsan_locks)
endif()

file(GLOB folders CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" *)
foreach(folder IN LISTS folders)
  file(GLOB sources CONFIGURE_DEPENDS "${folder}/*.cpp")
  if(NOT sources)
    continue()
  endif()
  add_executable(test_${folder} ${sources})
  add_dependencies(tests test_${folder})
  set_target_properties(test_${folder} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_include_directories(test_${folder} PRIVATE "${PROJECT_SOURCE_DIR}")
  target_compile_options(test_${folder} PRIVATE -O0)
  target_link_libraries(test_${folder} PRIVATE costep_private GTest::gmock_main)
  add_test(NAME ${folder} COMMAND test_${folder} --gtest_brief=1)
  set_tests_properties(${folder} PROPERTIES TIMEOUT 900)
  if(COSTEP_RPC_LIBRARIES AND NOT COSTEP_SANITIZE) # nothing is left to skip for
    set_tests_properties(${folder} PROPERTIES FAIL_REGULAR_EXPRESSION "  SKIPPED ")
  endif()
endforeach()
