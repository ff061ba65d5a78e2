#include "process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <csignal>
#include <cstring>
#include <iostream>
#include <set>
#include <string_view>
#include <system_error>

namespace costep::launcher {
namespace {

/// A line this long is copied without waiting for its end.
constexpr std::size_t kLongLine = 65536;

std::array<int, 2> make_pipe() {
  std::array<int, 2> ends{};
  checked(pipe2(ends.data(), O_CLOEXEC), "cannot create a pipe");
  fcntl(ends[0], F_SETFL, O_NONBLOCK);
  return ends;
}

[[noreturn]] void become(char** command, pid_t launcher, int out, int err) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != launcher) {
    _exit(1);
  }
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, nullptr);
  dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO);
  dup2(out, STDOUT_FILENO);
  dup2(err, STDERR_FILENO);
  execvp(command[0], command);
  const int error = errno;
  std::cerr << "cannot run " << command[0] << ": " << std::strerror(error)
            << (std::string_view(command[0]).ends_with(".py")
                    ? "; put `python` before a script\n"
                    : "\n");
  _exit(error == ENOENT ? 127 : 126);
}

}  // namespace

int checked(int result, const char* what) {
  if (result < 0) {
    throw std::system_error(errno, std::generic_category(), what);
  }
  return result;
}

Output::Output(int from, int to, int rank)
    : from_(from), to_(to), tag_("[" + std::to_string(rank) + "] ") {}

bool Output::pump() {
  if (from_ < 0) {
    return false;
  }
  std::array<char, kLongLine> buffer{};
  const ssize_t count = read(from_, buffer.data(), buffer.size());
  if (count == 0) {
    close_pipe();
  }
  if (count <= 0) {
    return false;
  }
  pending_.append(buffer.data(), count);
  emit(pending_.size() > 2 * kLongLine ? pending_.size()
                                       : pending_.find_last_of("\r\n") + 1);
  return true;
}

void Output::finish() {
  while (pump()) {
  }
  close_pipe();
}

void Output::close_pipe() {
  emit(pending_.size());
  if (from_ >= 0) {
    close(from_);
  }
  from_ = -1;
}

void Output::emit(std::size_t count) {
  std::string text;
  for (std::size_t at = 0; at < count;) {
    // A carriage return redraws a progress bar, which needs its tag again.
    const std::size_t end =
        std::min(count - 1, pending_.find_first_of("\r\n", at));
    text.append(tag_).append(pending_, at, end + 1 - at);
    at = end + 1;
  }
  if (count > 0 && !text.ends_with('\n') && !text.ends_with('\r')) {
    text += '\n';
  }
  pending_.erase(0, count);
  (to_ == STDOUT_FILENO ? std::cout : std::cerr) << text << std::flush;
}

Guardian::Guardian() {
  std::array<int, 2> ends{};
  checked(pipe2(ends.data(), O_CLOEXEC), "cannot create a pipe");
  pipe_ = ends[1];
  if (checked(fork(), "cannot start a process") == 0) {
    setpgid(0, 0);
    for (const int unused : {pipe_, STDOUT_FILENO, STDERR_FILENO}) {
      close(unused);
    }
    std::set<pid_t> groups;
    for (pid_t news = 0; read(ends[0], &news, sizeof news) > 0;) {
      groups.insert(std::abs(news));
      groups.erase(-news);
    }
    for (const pid_t group : groups) {
      kill(-group, SIGKILL);
    }
    _exit(0);
  }
  close(ends[0]);
}

void Guardian::tell(pid_t news) const {
  // The job can do without a guardian that someone has killed.
  [[maybe_unused]] const ssize_t written = write(pipe_, &news, sizeof news);
}

Process start(int rank, char** command) {
  const auto out = make_pipe();
  const auto err = make_pipe();
  const pid_t launcher = getpid();
  const pid_t pid = checked(fork(), "cannot start a process");
  if (pid == 0) {
    become(command, launcher, out[1], err[1]);
  }
  setpgid(pid, pid);  // as the child does, whichever runs first
  close(out[1]);
  close(err[1]);
  return {pid,
          {Output(out[0], STDOUT_FILENO, rank),
           Output(err[0], STDERR_FILENO, rank)}};
}

}  // namespace costep::launcher
