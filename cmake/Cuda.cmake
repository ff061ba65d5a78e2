# libcostep_cuda.so holds the GPU kernels, and libcostep.so loads it on demand.
# nvcc runs as a plain command: enabling the language would compile CUDA in
# every configure, even for a build that never asks for this target.

option(COSTEP_CUDA "Build the CUDA kernels if nvcc is found" ON)
set(COSTEP_CUDA_ARCHITECTURES "80;90" CACHE STRING
    "The GPUs to compile for, oldest first; later ones compile the PTX when they load it")

if(COSTEP_CUDA AND NOT COSTEP_SANITIZE)
  find_package(CUDAToolkit 12.1 QUIET) # the first with 32 KiB of kernel arguments
endif()
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  message(STATUS "The CUDA kernels need nvcc 12.1 or later, and are left out")
  return()
endif()

set(nvcc "${CUDAToolkit_NVCC_EXECUTABLE}" -ccbin "${CMAKE_CXX_COMPILER}" -std=c++20)
execute_process(COMMAND ${nvcc} -E -x cu /dev/null
                RESULT_VARIABLE refused OUTPUT_QUIET ERROR_VARIABLE reason)
if(refused)
  message(WARNING "The CUDA kernels are left out, since nvcc says:\n${reason}")
  return()
endif()

# The kernels use nothing newer than the oldest GPU, so all share its PTX.
list(GET COSTEP_CUDA_ARCHITECTURES 0 oldest)
list(TRANSFORM COSTEP_CUDA_ARCHITECTURES PREPEND sm_ OUTPUT_VARIABLE code)
list(JOIN code , code)
set(COSTEP_GPU_KERNELS "${code}")
set(flags -O2 -DNDEBUG --expt-relaxed-constexpr
    -fmad=false # the CPU's bits
    -arch=compute_${oldest} -code=${code},compute_${oldest}
    -Xptxas=--warn-on-spills,--warn-on-local-memory-usage
    -Xcompiler=-fPIC,-fvisibility=hidden,-ffp-contract=off)
if(COSTEP_DEVELOP)
  list(APPEND flags -Xptxas=--warning-as-error)
endif()

set(source "${PROJECT_SOURCE_DIR}/src/costep/kernels/gpu/cuda.cu")
add_custom_command(OUTPUT cuda.o DEPENDS "${source}" DEPFILE cuda.d
  COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${nvcc} ${flags}
    "-I${PROJECT_SOURCE_DIR}/include" "-I${PROJECT_SOURCE_DIR}/src" -isystem "${LibTorch_INCLUDE_DIR}"
    -MD -MT cuda.o -MF cuda.d -c "${source}" -o cuda.o
  COMMENT "Compiling the CUDA kernels for ${code}" VERBATIM)
add_library(costep_cuda MODULE "${PROJECT_BINARY_DIR}/cuda.o")
set_target_properties(costep_cuda PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(costep_cuda PRIVATE CUDA::cudart_static)
# This copy of the CUDA runtime stays apart from PyTorch's.
target_link_options(costep_cuda PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
if(TARGET LibTorch::CUDA)
  add_dependencies(LibTorch::CUDA costep_cuda) # a program that uses GPUs will load it
endif()
