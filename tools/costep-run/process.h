#pragma once

#include <sys/types.h>

#include <array>
#include <string>

namespace costep::launcher {

/// Returns `result`, or throws errno with `what` if it is negative.
int checked(int result, const char* what);

/// One output stream of a rank, copied to ours a tagged line at a time.
class Output {
 public:
  Output(int from, int to, int rank);

  /// The pipe to poll, or -1 after its end.
  int descriptor() const { return from_; }

  /// Copies what has arrived, and returns whether there was any.
  bool pump();

  /// Copies what is left, a last unfinished line too, and closes the pipe.
  void finish();

 private:
  void close_pipe();
  void emit(std::size_t count);

  int from_;
  int to_;
  std::string tag_;
  std::string pending_;
};

/// A process that outlives a killed launcher just long enough to kill the
/// ranks' process groups, since the kernel's death signal reaches only their
/// leaders.
class Guardian {
 public:
  Guardian();

  void guard(pid_t group) const { tell(group); }
  void release(pid_t group) const { tell(-group); }

 private:
  void tell(pid_t news) const;

  int pipe_;
};

/// A running rank, which leads a process group of its own.
struct Process {
  pid_t pid;
  std::array<Output, 2> outputs;
  bool running = true;
};

/// Starts `command` in the current environment. The kernel kills it if the
/// launcher dies.
Process start(int rank, char** command);

}  // namespace costep::launcher
