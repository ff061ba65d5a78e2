#include "costep/comm/bootstrap/rendezvous.h"

#include <array>
#include <charconv>
#include <climits>
#include <cstdlib>

#include "costep/error.h"

namespace costep::detail {
namespace {

/// The variables in which a launcher gives the rank and the number of ranks.
struct Launcher {
  const char* rank;
  const char* size;
};

// Innermost first: torchrun and mpirun often run inside a Slurm step.
constexpr std::array<Launcher, 3> kLaunchers{
    {{"RANK", "WORLD_SIZE"},
     {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
     {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}}};

std::string text(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

int number(const char* name, int low, int high) {
  const std::string value = text(name);
  const char* last = value.data() + value.size();
  int parsed = 0;
  const auto [end, error] = std::from_chars(value.data(), last, parsed);
  if (error != std::errc{} || end != last || parsed < low || parsed > high) {
    refuse(name, " must be a whole number from ", low, " to ", high,
           ", but is ", value.empty() ? "not set" : "'" + value + "'");
  }
  return parsed;
}

std::string master_address(int size) {
  if (!text("MASTER_ADDR").empty()) {
    return text("MASTER_ADDR");
  }
  if (text("OMPI_COMM_WORLD_LOCAL_SIZE") == std::to_string(size)) {
    return "127.0.0.1";
  }
  if (!text("SLURM_STEP_NODELIST").empty() &&
      text("OMPI_COMM_WORLD_RANK").empty()) {
    return first_host(text("SLURM_STEP_NODELIST"));
  }
  refuse(
      "MASTER_ADDR is not set; set it on every rank to the host of rank 0 "
      "(with Open MPI: mpirun -x MASTER_ADDR=HOST)");
}

/// MASTER_PORT, or one derived from the job's name so that jobs can share a
/// host. It lies below the kernel's ephemeral ports.
int master_port() {
  if (!text("MASTER_PORT").empty()) {
    return number("MASTER_PORT", 1, 65535);
  }
  const std::string job = text("OMPI_COMM_WORLD_RANK").empty()
                              ? text("SLURM_JOB_ID") + text("SLURM_STEP_ID")
                              : text("PMIX_NAMESPACE");
  return job.empty()
             ? 29500
             : 15000 + static_cast<int>(std::hash<std::string>{}(job) % 14000);
}

}  // namespace

Store store_from_env(int rank, int size, Deadline& deadline) {
  // torchrun may itself have been started by costep-run, and then prevails.
  const bool elastic = !text("TORCHELASTIC_RESTART_COUNT").empty();
  if (!elastic && !text("COSTEP_STORE").empty()) {
    return Store::file(text("COSTEP_STORE"), deadline);
  }
  if (size == 1) {
    return Store::in_memory();
  }
  const bool serve =
      rank == 0 && text("TORCHELASTIC_USE_AGENT_STORE") != "True";
  // torchrun's own store keeps the keys of earlier attempts.
  return Store::tcp(master_address(size), master_port(), serve, deadline)
      .under("attempt" + text("TORCHELASTIC_RESTART_COUNT"));
}

Rendezvous rendezvous_from_env(Deadline& deadline) {
  for (const Launcher& launcher : kLaunchers) {
    // A batch script has SLURM_PROCID but is no step, so the size decides.
    if (!text(launcher.size).empty() ||
        (&launcher == kLaunchers.data() && !text(launcher.rank).empty())) {
      const int size = number(launcher.size, 1, INT_MAX);
      const int rank = number(launcher.rank, 0, size - 1);
      return {store_from_env(rank, size, deadline), rank, size};
    }
  }
  return {Store::in_memory(), 0, 1};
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
