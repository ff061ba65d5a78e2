#pragma once

#include "costep/comm/bootstrap/store.h"

namespace costep::detail {

/// A rank's place in its job, and the store where the ranks meet.
struct Rendezvous {
  Store store;
  int rank;
  int size;
};

/// Reads the environment of costep-run, torchrun, Slurm or MPI. Without a
/// launcher the process is a job of one rank. Every call gives the same keys,
/// so meet() there first.
Rendezvous rendezvous_from_env(Deadline& deadline);

/// The store of that environment, for a rank and size that the caller knows.
Store store_from_env(int rank, int size, Deadline& deadline);

/// The first host of a Slurm host list such as "node[03-07,09],other".
std::string first_host(const std::string& list);

}  // namespace costep::detail
