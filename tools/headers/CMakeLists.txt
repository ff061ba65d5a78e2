# Copies the headers that the build would find or download into include/ of this
# project's build folder. `tools/gpu.sh headers` runs it.

cmake_minimum_required(VERSION 3.25)
project(headers LANGUAGES NONE)

include(../../cmake/Headers.cmake)
file(COPY "${nlohmann_json_INCLUDE_DIR}/nlohmann" "${xxHash_INCLUDE_DIR}/xxhash.h"
     DESTINATION include)
