// Times all-reduce from C++ beside Open MPI. Run under mpirun; rank 0 prints a
// line a size: bytes, then the median seconds of MPI, of an ordinary tensor and
// of one in the arena.

#include <ATen/ops/zeros.h>
#include <mpi.h>

#include <algorithm>
#include <array>
#include <iostream>

#include "costep/comm.h"

int main(int argc, char** argv) try {
  MPI_Init(&argc, &argv);
  const auto world = costep::Group::from_env();
  for (const std::int64_t bytes : {4 << 10, 256 << 10, 4 << 20, 64 << 20}) {
    const at::Tensor plain = at::zeros({bytes / 4});
    const at::Tensor shared = world.zeros({bytes / 4});
    const std::array<std::function<void()>, 3> contenders{
        [&] {
          MPI_Allreduce(MPI_IN_PLACE, plain.data_ptr(), plain.numel(),
                        MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
        },
        [&] { world.all_reduce(plain); }, [&] { world.all_reduce(shared); }};
    const std::int64_t calls =
        std::clamp<std::int64_t>((128 << 20) / bytes, 1, 4000);
    std::array<std::vector<double>, 3> samples;
    for (int round = 0; round < 11; ++round) {
      for (std::size_t i = 0; i < contenders.size(); ++i) {
        contenders[i]();
        const double start = MPI_Wtime();
        for (std::int64_t call = 0; call < calls; ++call) {
          contenders[i]();
        }
        samples[i].push_back((MPI_Wtime() - start) / calls);
      }
    }
    if (world.rank() == 0) {
      std::cout << bytes;
      for (std::vector<double>& times : samples) {
        std::ranges::sort(times);
        std::cout << " " << times[times.size() / 2];
      }
      std::cout << "\n";
    }
  }
  return MPI_Finalize();
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
