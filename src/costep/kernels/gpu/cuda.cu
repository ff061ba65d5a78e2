// libcostep_cuda.so: the kernels on NVIDIA's GPUs. This is all the code that a
// host cannot run.

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "costep/kernels/gpu/built_in.h"

namespace costep::kernels::gpu {

struct CudaBlock {
  COSTEP_DEVICE int index() const { return static_cast<int>(blockIdx.x); }

  template <class Work>
  COSTEP_DEVICE void threads(const Work& work) const {
    work(static_cast<int>(threadIdx.x));
    __syncthreads();
  }

  COSTEP_DEVICE double* shared() const {
    __shared__ double numbers[kThreads];
    return numbers;
  }

  COSTEP_DEVICE std::uint32_t* words() const {
    __shared__ std::uint32_t numbers[kWords];
    return numbers;
  }
};

// Without __grid_constant__ each thread would copy the table that it indexes.
template <class Kernel>
__global__ void __launch_bounds__(kThreads)
    run(const __grid_constant__ Kernel kernel) {
  kernel(CudaBlock{});
}

class CudaLaunch {
 public:
  explicit CudaLaunch(Queue queue)
      : stream_(static_cast<cudaStream_t>(queue.stream)) {
    check(cudaSetDevice(queue.device));
  }

  template <class Kernel>
  void operator()(const Kernel& kernel, int blocks) const {
    run<<<blocks, kThreads, 0, stream_>>>(kernel);
    check(cudaGetLastError());
  }

 private:
  static void check(cudaError_t status) {
    if (status != cudaSuccess) {
      cudaGetLastError();  // or the next launch would report it again
      throw std::runtime_error(
          std::string("costep cannot launch its CUDA kernels: ") +
          cudaGetErrorString(status));
    }
  }

  cudaStream_t stream_;
};

}  // namespace costep::kernels::gpu

const costep::kernels::gpu::Runtime* costep_gpu_runtime() {
  using namespace costep::kernels::gpu;
  static const BuiltIn<CudaLaunch> runtime;
  return &runtime;
}
