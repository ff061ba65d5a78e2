#pragma once

// Group::from_mpi. A program that includes this links MPI; costep does not.

#include <mpi.h>

#include "costep/comm/group.h"

namespace costep {

template <class Communicator>
Group Group::from_mpi(Communicator communicator, const GroupOptions& options) {
  int started = 0;
  int ended = 0;
  MPI_Initialized(&started);
  MPI_Finalized(&ended);
  if (started == 0 || ended != 0) {
    detail::refuse("from_mpi: call it between MPI_Init and MPI_Finalize");
  }
  if (communicator == MPI_COMM_NULL) {
    return {};  // as for a rank that stays out of a split
  }
  const auto check = [](int code) {
    if (code != MPI_SUCCESS) {
      throw CommError(c10::str("from_mpi: MPI has returned error ", code));
    }
  };
  int rank = 0;
  int size = 0;
  check(MPI_Comm_rank(communicator, &rank));
  check(MPI_Comm_size(communicator, &size));
  const auto share = [&](std::string text) {
    int length = static_cast<int>(text.size());
    check(MPI_Bcast(&length, 1, MPI_INT, 0, communicator));
    text.resize(length);
    check(MPI_Bcast(text.data(), length, MPI_CHAR, 0, communicator));
    return text;
  };
  const auto all_hold = [&](bool own) {
    int all = own ? 1 : 0;
    check(
        MPI_Allreduce(MPI_IN_PLACE, &all, 1, MPI_INT, MPI_LAND, communicator));
    return all != 0;
  };
  return detail::connect_through(rank, size, share, all_hold, options);
}

}  // namespace costep
