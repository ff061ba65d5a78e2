// costep_sim: loading this module adds the simulated machine to PyTorch.

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "tests/gpu/sim/machine.h"
#include "tests/gpu/sim/nccl.h"

PYBIND11_DECLARE_HOLDER_TYPE(T, c10::intrusive_ptr<T>, true)

PYBIND11_MODULE(costep_sim, module) {
  using namespace costep::sim;
  module.def("take_faults", &take_faults);
  module.def("host_wait_count", &host_wait_count);
  module.def("launch_count", &launch_count);
  module.def("nccl_shutdown_count", [] { return Nccl::shutdowns; });
  module.def("nccl_abort_count", [] { return Nccl::aborts; });
  module.def("break_kernels", [] { kernels_are_broken = true; });
  module.def("take_nccl_calls", [] { return std::exchange(Nccl::calls, {}); });
  module.def(
      "new_nccl",
      [](const c10::intrusive_ptr<c10d::Store>& store, int rank,
         int size) -> c10::intrusive_ptr<c10d::Backend> {
        return c10::make_intrusive<Nccl>(store, rank, size);
      },
      pybind11::call_guard<pybind11::gil_scoped_release>());
}
