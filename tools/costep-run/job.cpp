#include "job.h"

#include <netinet/in.h>
#include <poll.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstring>
#include <iostream>
#include <optional>
#include <vector>

#include "costep/base/cores.h"
#include "process.h"

namespace costep::launcher {
namespace {

using Clock = std::chrono::steady_clock;

/// How long ranks have to exit after they are asked to.
constexpr auto kGrace = std::chrono::seconds(3);

/// A loopback port for programs that rendezvous through MASTER_PORT.
int free_port() {
  const int probe =
      checked(socket(AF_INET, SOCK_STREAM, 0), "cannot open a socket");
  sockaddr_in address{.sin_family = AF_INET,
                      .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t length = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  const bool found = bind(probe, generic, length) == 0 &&
                     getsockname(probe, generic, &length) == 0;
  close(probe);
  return found ? ntohs(address.sin_port) : 29500;
}

/// Sets the variables that all ranks share. Their store is a file without a
/// name, so nothing listens on a port and nothing outlives the job.
void describe_job(int ranks) {
  const int store = checked(memfd_create("costep-store", MFD_CLOEXEC),
                            "cannot create the job's store");
  fchmod(store, S_IRUSR | S_IWUSR);
  const std::string path =
      "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(store);
  setenv("COSTEP_STORE", path.c_str(), 1);
  setenv("WORLD_SIZE", std::to_string(ranks).c_str(), 1);
  setenv("LOCAL_WORLD_SIZE", std::to_string(ranks).c_str(), 1);
  setenv("MASTER_ADDR", "127.0.0.1", 1);
  setenv("MASTER_PORT", std::to_string(free_port()).c_str(), 1);
  setenv("PYTHONUNBUFFERED", "1", 0);
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0) {
    const int threads = detail::threads_for_each(ranks, CPU_COUNT(&cores));
    setenv("OMP_NUM_THREADS", std::to_string(threads).c_str(), 0);
  }
}

/// A descriptor that delivers the signals that matter to the launcher.
int take_signals() {
  sigset_t set;
  sigemptyset(&set);
  for (const int signal :
       {SIGCHLD, SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGPIPE}) {
    sigaddset(&set, signal);
  }
  sigprocmask(SIG_BLOCK, &set, nullptr);
  return checked(signalfd(-1, &set, SFD_CLOEXEC | SFD_NONBLOCK),
                 "cannot watch signals");
}

class Job {
 public:
  Job(int ranks, char** command) : signals_(take_signals()) {
    describe_job(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      setenv("RANK", std::to_string(rank).c_str(), 1);
      setenv("LOCAL_RANK", std::to_string(rank).c_str(), 1);
      processes_.push_back(start(rank, command));
      guardian_.guard(processes_.back().pid);
    }
  }

  int supervise() {
    while (std::ranges::any_of(processes_, &Process::running)) {
      pump();
      for (signalfd_siginfo info{}; read(signals_, &info, sizeof info) > 0;) {
        const int signal = static_cast<int>(info.ssi_signo);
        if (signal == SIGCHLD) {
          reap();
        } else {
          // A second Ctrl-C does not wait.
          end(128 + signal, status_ ? SIGKILL : signal);
        }
      }
      if (status_ && Clock::now() > kill_time_) {
        end(*status_, SIGKILL);
      }
    }
    return status_.value_or(0);
  }

 private:
  /// Sleeps until there is output or a signal, and copies the output.
  void pump() {
    std::vector<pollfd> watched{{signals_, POLLIN}};
    for (const Process& process : processes_) {
      for (const Output& output : process.outputs) {
        watched.push_back({output.descriptor(), POLLIN});
      }
    }
    std::erase_if(watched, [](const pollfd& entry) { return entry.fd < 0; });
    poll(watched.data(), watched.size(), status_ ? 100 : -1);
    for (Process& process : processes_) {
      for (Output& output : process.outputs) {
        output.pump();
      }
    }
  }

  void reap() {
    // WNOWAIT keeps the number of the process group ours while we signal it.
    for (siginfo_t child{};
         waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) == 0 &&
         child.si_pid != 0;
         child = {}) {
      const auto process =
          std::ranges::find(processes_, child.si_pid, &Process::pid);
      if (process != processes_.end()) {
        kill(-child.si_pid, SIGKILL);  // whatever the rank left running
        guardian_.release(child.si_pid);
        retire(*process, child);
      }
      waitpid(child.si_pid, nullptr, 0);
    }
  }

  void retire(Process& process, const siginfo_t& child) {
    process.running = false;
    for (Output& output : process.outputs) {
      output.finish();
    }
    const bool exited = child.si_code == CLD_EXITED;
    if (status_ || (exited && child.si_status == 0)) {
      return;
    }
    std::cerr << "costep-run: rank " << &process - processes_.data();
    if (exited) {
      std::cerr << " exited with status " << child.si_status << "\n";
    } else {
      std::cerr << " ended on signal " << child.si_status << " ("
                << strsignal(child.si_status) << ")\n";
    }
    end(exited ? child.si_status : 128 + child.si_status, SIGTERM);
  }

  /// Signals every rank. The first call sets the job's exit status.
  void end(int status, int signal) {
    if (!status_) {
      status_ = status;
      kill_time_ = Clock::now() + kGrace;
    }
    for (const Process& process : processes_) {
      if (process.running) {
        kill(-process.pid, signal);
      }
    }
  }

  int signals_;
  Guardian guardian_;
  std::vector<Process> processes_;
  std::optional<int> status_;
  Clock::time_point kill_time_;
};

}  // namespace

int run_job(int ranks, char** command) {
  return Job(ranks, command).supervise();
}

}  // namespace costep::launcher
