# The fuzzers of the two formats, which need Clang and nothing of LibTorch.

find_program(COSTEP_FUZZ_COMPILER NAMES clang++ clang++-14 NO_CMAKE_PATH)
if(NOT COSTEP_FUZZ_COMPILER)
  return()
endif()

function(add_fuzzer name)
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  add_custom_target(${name}
    COMMAND "${COSTEP_FUZZ_COMPILER}" -std=c++20 -O1 -g -fsanitize=fuzzer,address,undefined
      -fno-sanitize-recover=all "-I${PROJECT_SOURCE_DIR}/include" "-I${PROJECT_SOURCE_DIR}/src"
      "-idirafter${nlohmann_json_INCLUDE_DIR}" "-idirafter${xxHash_INCLUDE_DIR}" ${sources}
      -o "${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/${name}")
endfunction()

add_fuzzer(fuzz_decoder src/costep/rpc/wire/*.cpp tests/rpc/fuzz/*.cpp)
add_fuzzer(fuzz_checkpoint src/costep/checkpoint/format/*.cpp tests/checkpoint/fuzz/*.cpp)
