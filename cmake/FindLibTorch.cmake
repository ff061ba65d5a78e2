# Finds LibTorch, and defines LibTorch::LibTorch and LibTorch_VERSION. Torch_DIR
# decides if it is set, as it is after find_package(Torch). Otherwise LibTorch is
# sought under Torch_ROOT, in a prefix (CMAKE_PREFIX_PATH, conda), where an installed
# costep found it, or in the torch package of Python_EXECUTABLE.
# A CUDA build also has LibTorch::CUDA, for programs that use GPUs.
#
# LibTorch's own TorchConfig.cmake is not used: a CUDA build's insists on the
# CUDA toolkit, which CPU code does not need.

set(_torch_dir "${Torch_DIR}")
if(NOT _torch_dir)
  set(_torch_dir "$ENV{Torch_DIR}")
endif()
set(_torch_remedy "Run `pip install torch`, or add LibTorch to CMAKE_PREFIX_PATH.")

if(_torch_dir)
  # An earlier run may have cached another LibTorch.
  unset(LibTorch_LIBRARY CACHE)
  unset(LibTorch_INCLUDE_DIR CACHE)
  find_library(LibTorch_LIBRARY torch_cpu PATH_SUFFIXES lib lib64 NO_DEFAULT_PATH
               PATHS "${_torch_dir}" "${_torch_dir}/../.." "${_torch_dir}/../../..")
  set(_torch_remedy "Torch_DIR is ${_torch_dir}, but must be share/cmake/Torch in a LibTorch of that version.")
elseif(NOT LibTorch_LIBRARY)
  if(NOT Python_EXECUTABLE)
    find_program(Python_EXECUTABLE NAMES python3 python)
  endif()
  if(Python_EXECUTABLE)
    execute_process(
      COMMAND "${Python_EXECUTABLE}" -c
              "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE _torch_package OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
  endif()
  find_library(LibTorch_LIBRARY torch_cpu PATH_SUFFIXES lib lib64 NO_DEFAULT_PATH
               PATHS ${Torch_ROOT} ENV Torch_ROOT)
  find_library(LibTorch_LIBRARY torch_cpu HINTS ${_torch_hint} "${_torch_package}/lib")
endif()

if(LibTorch_LIBRARY)
  # Conda's package links to the environment's lib/, beside the real headers.
  file(REAL_PATH "${LibTorch_LIBRARY}" _torch_library)
  cmake_path(GET _torch_library PARENT_PATH LibTorch_LIBRARY_DIR)
  find_path(LibTorch_INCLUDE_DIR ATen/core/Tensor.h
            PATHS "${LibTorch_LIBRARY_DIR}/../include" NO_DEFAULT_PATH)
endif()

if(LibTorch_INCLUDE_DIR)
  file(STRINGS "${LibTorch_INCLUDE_DIR}/torch/headeronly/version.h" _torch_version
       REGEX "#define TORCH_VERSION_(MAJOR|MINOR|PATCH) ")
  string(REGEX MATCHALL "[0-9]+" _torch_version "${_torch_version}")
  list(JOIN _torch_version . LibTorch_VERSION)
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch
  REQUIRED_VARS LibTorch_LIBRARY LibTorch_INCLUDE_DIR
  VERSION_VAR LibTorch_VERSION
  HANDLE_VERSION_RANGE
  REASON_FAILURE_MESSAGE "${_torch_remedy}")

# The targets are global, for a project that has costep as a subdirectory.
if(LibTorch_FOUND AND NOT TARGET LibTorch::LibTorch)
  add_library(LibTorch::LibTorch INTERFACE IMPORTED GLOBAL)
  target_include_directories(LibTorch::LibTorch INTERFACE
    "${LibTorch_INCLUDE_DIR}" "${LibTorch_INCLUDE_DIR}/torch/csrc/api/include")
  target_link_libraries(LibTorch::LibTorch INTERFACE
    "${LibTorch_LIBRARY_DIR}/libtorch_cpu.so" "${LibTorch_LIBRARY_DIR}/libc10.so")
  if(EXISTS "${LibTorch_LIBRARY_DIR}/libtorch_cuda.so")
    # It registers its operators as it loads, so the linker must not drop it.
    add_library(LibTorch::CUDA INTERFACE IMPORTED GLOBAL)
    target_link_libraries(LibTorch::CUDA INTERFACE LibTorch::LibTorch
      "-Wl,--push-state,--no-as-needed,${LibTorch_LIBRARY_DIR}/libtorch_cuda.so,--pop-state"
      "${LibTorch_LIBRARY_DIR}/libc10_cuda.so")
  endif()
endif()
