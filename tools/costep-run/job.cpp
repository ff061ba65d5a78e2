// Supervises the ranks from one thread, which sleeps in poll() on their output
// and on a signalfd.
//
// A rank's failure, or a signal to the launcher, *ends* the job: that fixes the
// exit status and signals the ranks. Those that still run after a time of grace
// are killed, and so are all at a second Ctrl-C. With --respawn a failure ends
// nothing until the ranks of the elastic job have given their Verdict.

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
#include <fstream>
#include <iostream>
#include <iterator>
#include <optional>
#include <set>
#include <sstream>
#include <vector>

#include "costep/base/cores.h"
#include "process.h"

namespace costep::launcher {
namespace {

using Clock = std::chrono::steady_clock;

/// How long ranks have to exit after they are asked to.
constexpr auto kGrace = std::chrono::seconds(3);

/// How much longer they have while an elastic job saves.
constexpr auto kGraceToSave = std::chrono::minutes(5);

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

/// Makes a file without a name, and puts its path into a variable.
std::string share_file(const char* variable) {
  const int file = checked(memfd_create(variable, MFD_CLOEXEC),
                           "cannot create a file in memory");
  fchmod(file, S_IRUSR | S_IWUSR);
  std::string path =
      "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(file);
  setenv(variable, path.c_str(), 1);
  return path;
}

/// How an elastic job stands, as its ranks append it to a file: it "runs", it
/// runs and "saves" before it stops, it is "done", or it has "failed".
struct Verdict {
  explicit Verdict(const std::string& path) {
    std::ifstream file(path);
    for (std::string line; std::getline(file, line);) {
      std::istringstream words(line);
      word.clear();
      words >> word;
      finishers = {std::istream_iterator<pid_t>(words), {}};
    }
  }

  bool has_ended() const { return word == "done" || word == "failed"; }

  std::string word;           ///< the last one; empty for any other job
  std::set<pid_t> finishers;  ///< the process groups that have completed it
};

/// Sets the variables that all ranks share. Their store is a file without a
/// name, so nothing listens on a port and nothing outlives the job. A store at
/// HOST:PORT, which joins several launchers, takes its place.
void describe_job(int ranks) {
  const char* given = getenv("COSTEP_STORE");
  if (given == nullptr || std::strchr(given, ':') == nullptr) {
    share_file("COSTEP_STORE");
  }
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
  Job(int ranks, std::optional<int> respawns, char** command)
      : signals_(take_signals()), respawns_(respawns), command_(command) {
    describe_job(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      processes_.push_back(launch(rank));
    }
  }

  int supervise() {
    while (std::ranges::any_of(processes_, &Process::running)) {
      pump();
      for (signalfd_siginfo info{}; read(signals_, &info, sizeof info) > 0;) {
        const int signal = static_cast<int>(info.ssi_signo);
        if (signal == SIGCHLD) {
          reap();
        } else if (!status_) {
          end(128 + signal, signal);
        } else if (signal == SIGINT || signal == SIGQUIT) {
          end(*status_, SIGKILL);  // a second Ctrl-C does not wait
        }
      }
      if (status_ && Clock::now() > kill_time_ &&
          (Verdict(verdict_).word != "saves" ||
           Clock::now() > kill_time_ + kGraceToSave)) {
        end(*status_, SIGKILL);
      }
    }
    return status_.value_or(Verdict(verdict_).word == "done" ? 0 : unreplaced_);
  }

 private:
  Process launch(int rank) const {
    setenv("RANK", std::to_string(rank).c_str(), 1);
    setenv("LOCAL_RANK", std::to_string(rank).c_str(), 1);
    Process process = start(rank, command_);
    guardian_.guard(process.pid);
    return process;
  }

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
    const int status = exited ? child.si_status : 128 + child.si_status;
    const Verdict verdict(verdict_);
    const auto has_finished = [&](const Process& each) {
      return verdict.finishers.contains(each.pid);
    };
    // A rank that is frozen or still starting has no more part in a done job.
    const bool is_spare = verdict.word == "done" && !has_finished(process);
    if (!status_ && status != 0 && !is_spare) {
      const auto rank = static_cast<int>(&process - processes_.data());
      std::cerr << "costep-run: rank " << rank;
      if (exited) {
        std::cerr << " exited with status " << child.si_status;
      } else {
        std::cerr << " ended on signal " << child.si_status << " ("
                  << strsignal(child.si_status) << ")";
      }
      if (!respawns_ || verdict.has_ended()) {
        // The ranks of a failed job all raise, and one has the cause to print.
        end(status, verdict.word == "failed" ? 0 : SIGTERM);
      } else if (*respawns_ > 0) {
        std::cerr << "; replacing it";
        --*respawns_;
        process = launch(rank);
      } else if (unreplaced_ == 0) {
        unreplaced_ = status;
      }
      std::cerr << "\n";
    }
    if (!status_ && verdict.word == "done" &&
        std::ranges::none_of(processes_, [&](const Process& each) {
          return each.running && has_finished(each);
        })) {
      end(0, SIGKILL);
    }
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
  std::optional<int> respawns_;  // that are left
  char** command_;
  const std::string verdict_ = share_file("COSTEP_VERDICT");
  int unreplaced_ = 0;  // the status of the first such rank
  Guardian guardian_;
  std::vector<Process> processes_;
  std::optional<int> status_;
  Clock::time_point kill_time_;
};

}  // namespace

int run_job(int ranks, std::optional<int> respawns, char** command) {
  return Job(ranks, respawns, command).supervise();
}

}  // namespace costep::launcher
