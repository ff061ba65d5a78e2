#pragma once

// The one place that touches PyTorch's process-wide state: it gives a thread
// its own view of the default generator and of the thread count.

#include <ATen/core/Generator.h>

namespace costep::detail {

/// While it lives, random CPU operations of this thread that name no generator
/// draw from a new one, and ATen uses `threads` threads for this thread's work.
class ThreadRank {
 public:
  explicit ThreadRank(int threads);
  ThreadRank(const ThreadRank&) = delete;
  ThreadRank& operator=(const ThreadRank&) = delete;
  ~ThreadRank();

  /// Whether the calling thread is a rank.
  static bool is_here();

  /// The calling thread's ATen threads, divided among `ranks` thread ranks.
  static int share_of_threads(int ranks);

 private:
  at::Generator generator_;
};

}  // namespace costep::detail
