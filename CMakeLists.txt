cmake_minimum_required(VERSION 3.25)
# The figures in docs/performance.md are those of -O2.
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG" CACHE STRING "Flags of a Release build")
endif()
file(STRINGS include/costep/version.h version REGEX "^#define")
string(REGEX MATCHALL "[0-9]+" version "${version}")
list(JOIN version . version)
project(costep VERSION ${version} LANGUAGES CXX)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS include/costep/version.h)

option(COSTEP_PYTHON "Build the Python package" OFF)
option(COSTEP_DEVELOP "Build tests, examples and benchmarks" OFF)
set(COSTEP_SANITIZE "" CACHE STRING "The value of -fsanitize=")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_UNITY_BUILD_RELOCATABLE ON) # lets checkouts share ccache's results
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
list(APPEND CMAKE_MODULE_PATH "${PROJECT_SOURCE_DIR}/cmake")

if(COSTEP_PYTHON)
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
endif()
find_package(LibTorch 2.11 REQUIRED)
find_package(Threads REQUIRED)
include(cmake/Headers.cmake)
string(REGEX MATCH "^[0-9]+\\.[0-9]+" COSTEP_TORCH_MINOR "${LibTorch_VERSION}")

if(PROJECT_IS_TOP_LEVEL)
  # Option structs are meant to be initialised in part.
  add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
    add_compile_options(-Wno-maybe-uninitialized) # in GCC's own AVX-512 header
  endif()
endif()
if(COSTEP_SANITIZE)
  add_compile_options(-fsanitize=${COSTEP_SANITIZE} -fno-sanitize-recover=all
                      $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  add_link_options(-fsanitize=${COSTEP_SANITIZE})
endif()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/costep/*.cpp)
add_library(costep SHARED ${sources})
add_library(costep::costep ALIAS costep)
# LibTorch's headers cost more than these files do, so each folder is one unit.
# The kernels cost more than their headers, and stay apart.
set_target_properties(costep PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
list(FILTER sources EXCLUDE REGEX "/src/costep/(kernels/|optim/rules_)")
foreach(source IN LISTS sources)
  string(REGEX REPLACE ".*/src/costep/(.*)/[^/]*" "\\1" folder "${source}")
  string(REPLACE / _ folder "${folder}")
  set_source_files_properties("${source}" PROPERTIES UNITY_GROUP ${folder})
endforeach()
target_compile_features(costep PUBLIC cxx_std_20)
target_include_directories(costep PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" PRIVATE src)
target_include_directories(costep SYSTEM PRIVATE "${nlohmann_json_INCLUDE_DIR}" "${xxHash_INCLUDE_DIR}")
target_link_libraries(costep PUBLIC LibTorch::LibTorch Threads::Threads)
# Without contraction every instruction set gives the same bits. The flags are
# public because a user's own rule is compiled in the user's file.
target_compile_options(costep
  PUBLIC "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno>"
  PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-fno-semantic-interposition>")
target_compile_definitions(costep PRIVATE AT_PER_OPERATOR_HEADERS)
# For the bindings and the tests, which also use the private headers.
add_library(costep_private INTERFACE)
target_include_directories(costep_private INTERFACE src)
target_include_directories(costep_private SYSTEM INTERFACE "${xxHash_INCLUDE_DIR}")
target_link_libraries(costep_private INTERFACE costep)
include(cmake/Cuda.cmake)
include(cmake/Gloo.cmake)
include(cmake/Rpc.cmake)

file(GLOB sources CONFIGURE_DEPENDS tools/costep-run/*.cpp)
add_executable(costep-run ${sources})
target_compile_features(costep-run PRIVATE cxx_std_20)

if(COSTEP_PYTHON)
  add_subdirectory(python)
endif()
if(COSTEP_DEVELOP)
  enable_testing()
  include(cmake/Fuzz.cmake)
  add_subdirectory(tests)
  add_subdirectory(examples)
  add_subdirectory(benchmarks)
endif()
include(cmake/Install.cmake)
