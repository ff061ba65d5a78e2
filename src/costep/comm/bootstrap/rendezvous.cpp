#include "costep/comm/bootstrap/rendezvous.h"

#include <array>
#include <climits>

#include "costep/base/environment.h"
#include "costep/error.h"

namespace costep::detail {
namespace {

/// The variables in which a launcher gives the rank and the number of ranks.
struct Launcher {
  const char* rank;
  const char* size;
};

// Innermost first: torchrun and mpirun often run inside a Slurm step.
constexpr std::array<Launcher, 4> kLaunchers{
    {{"RANK", "WORLD_SIZE"},
     {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
     {"PMI_RANK", "PMI_SIZE"},  // MPICH, Intel MPI and Cray
     {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}}};

std::string master_address(int size) {
  if (is_set("MASTER_ADDR")) {
    return variable("MASTER_ADDR");
  }
  for (const char* on_this_host :
       {"OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "PMI_LOCAL_SIZE"}) {
    if (variable(on_this_host) == std::to_string(size)) {
      return "127.0.0.1";
    }
  }
  if (is_set("SLURM_STEP_NODELIST") && !is_set("OMPI_COMM_WORLD_RANK")) {
    return first_host(variable("SLURM_STEP_NODELIST"));
  }
  refuse(
      "MASTER_ADDR is not set; set it on every rank to the host of rank 0 "
      "(Open MPI: mpirun -x MASTER_ADDR=HOST; MPICH: mpiexec -genv MASTER_ADDR "
      "HOST)");
}

/// MASTER_PORT, or one derived from the job's name so that jobs can share a
/// host. It lies below the kernel's ephemeral ports.
int master_port() {
  if (is_set("MASTER_PORT")) {
    return whole_number("MASTER_PORT", 1, 65535);
  }
  const std::string job =
      !is_set("OMPI_COMM_WORLD_RANK")
          ? variable("SLURM_JOB_ID") + variable("SLURM_STEP_ID")
          : variable("PMIX_NAMESPACE");
  return job.empty()
             ? 29500
             : 15000 + static_cast<int>(std::hash<std::string>{}(job) % 14000);
}

}  // namespace

Store store_from_env(int rank, int size, Deadline& deadline) {
  // torchrun may itself have been started by costep-run, and then prevails.
  const bool elastic = is_set("TORCHELASTIC_RESTART_COUNT");
  if (is_set("COSTEP_STORE") &&
      !(elastic && variable("COSTEP_STORE").starts_with('/'))) {
    return Store::at(variable("COSTEP_STORE"), deadline);
  }
  if (size == 1) {
    return Store::in_memory();
  }
  const bool serve =
      rank == 0 && variable("TORCHELASTIC_USE_AGENT_STORE") != "True";
  return Store::tcp(master_address(size), master_port(), serve, deadline);
}

Rendezvous rendezvous_from_env(Deadline& deadline) {
  for (const Launcher& launcher : kLaunchers) {
    // A batch script has SLURM_PROCID but is no step, so the size decides.
    if (is_set(launcher.size) ||
        (&launcher == kLaunchers.data() && is_set(launcher.rank))) {
      const int size = whole_number(launcher.size, 1, INT_MAX);
      const int rank = whole_number(launcher.rank, 0, size - 1);
      return {store_from_env(rank, size, deadline), rank, size};
    }
  }
  if (is_set("PMI_RANK")) {
    refuse(
        "the launcher has set PMI_RANK but not PMI_SIZE; set that to the "
        "number of ranks");
  }
  return {store_from_env(0, 1, deadline), 0, 1};
}

std::string first_host(const std::string& list) {
  std::string host;
  for (std::size_t at = 0; at < list.size() && list[at] != ','; ++at) {
    if (list[at] == '[') {
      host += list.substr(at + 1, list.find_first_of("-,]", at) - at - 1);
      at = std::min(list.find(']', at), list.size());
    } else {
      host += list[at];
    }
  }
  return host;
}

}  // namespace costep::detail
