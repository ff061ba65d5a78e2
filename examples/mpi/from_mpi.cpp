// An MPI program that trains on a communicator of its own choice: here the even
// and the odd ranks each fit a line. The model is a plain list of tensors.
//
//   mpirun -n 4 from_mpi

#include <ATen/ATen.h>
#include <costep/mpi.h>
#include <costep/parallel.h>

#include <iostream>

namespace {

void fit(const costep::Group& group, double slope) {
  const std::vector params{at::zeros({}).requires_grad_()};
  const costep::DistributedDataParallel ddp(params, group);
  costep::Optimizer optimizer(params, costep::SGD{.lr = 0.1});
  const at::Tensor x = at::full({}, 1.0 + group.rank());
  for (int step = 0; step < 100; ++step) {
    (params[0] * x - slope * x).square().backward();
    optimizer.step();
    optimizer.zero_grad();
  }
  std::cout << c10::str("rank ", group.rank(), " of ", group.size(), ": slope ",
                        params[0].item<float>(), "\n");
}

}  // namespace

int main(int argc, char** argv) try {
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
  fit(costep::Group::from_mpi(half), 2 + rank % 2);
  MPI_Finalize();
} catch (const std::exception& error) {
  std::cerr << "from_mpi: " << error.what() << "\n";
  return MPI_Abort(MPI_COMM_WORLD, 1);
}
