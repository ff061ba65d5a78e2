# nlohmann/json and xxHash, of which only the headers are used. Each is found, or
# else downloaded. Sets nlohmann_json_INCLUDE_DIR and xxHash_INCLUDE_DIR.

include(FetchContent)

function(find_or_fetch name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "HEADER;DEBIAN;URL;SHA256;FOLDER" "")
  find_path(${name}_INCLUDE_DIR ${arg_HEADER})
  if(NOT ${name}_INCLUDE_DIR)
    message(STATUS "Downloading ${name}. To build with no network: sudo apt install ${arg_DEBIAN}")
    # SOURCE_SUBDIR names no folder, which keeps the library's own build out.
    FetchContent_Declare(costep_${name} URL ${arg_URL} URL_HASH SHA256=${arg_SHA256}
                         SOURCE_SUBDIR none)
    FetchContent_MakeAvailable(costep_${name})
    FetchContent_GetProperties(costep_${name} SOURCE_DIR source)
    set(${name}_INCLUDE_DIR "${source}/${arg_FOLDER}" PARENT_SCOPE)
  endif()
endfunction()

find_or_fetch(nlohmann_json HEADER nlohmann/json.hpp DEBIAN nlohmann-json3-dev
  URL https://github.com/nlohmann/json/releases/download/v3.12.0/json.tar.xz
  SHA256 42f6e95cad6ec532fd372391373363b62a14af6d771056dbfc86160e6dfff7aa
  FOLDER single_include)
find_or_fetch(xxHash HEADER xxhash.h DEBIAN libxxhash-dev
  URL https://github.com/Cyan4973/xxHash/archive/refs/tags/v0.8.3.tar.gz
  SHA256 aae608dfe8213dfd05d909a57718ef82f30722c392344583d3f39050c7f29a80
  FOLDER .)
