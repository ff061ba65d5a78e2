#pragma once

#include <unistd.h>

#include <memory>
#include <thread>

namespace costep::detail {

/// Whether the caller runs in the process that created this object, and not in
/// a forked copy of it.
class Birthplace {
 public:
  bool is_here() const { return getpid() == pid_; }

 private:
  pid_t pid_ = getpid();
};

/// A thread that its owner joins, unless the owner dies on that very thread or
/// in a forked child, where the thread does not exist. The thread's function
/// must therefore keep what it uses alive.
class OwnedThread {
 public:
  bool started() const { return thread_ != nullptr; }

  template <class Function>
  void start(Function function) {
    thread_ = std::make_unique<std::thread>(std::move(function));
  }

  /// Call this after telling the thread to stop.
  void join() {
    if (!thread_ || !birthplace_.is_here()) {
      [[maybe_unused]] const std::thread* abandoned = thread_.release();
    } else if (thread_->get_id() == std::this_thread::get_id()) {
      thread_->detach();
    } else {
      thread_->join();
    }
  }

 private:
  Birthplace birthplace_;
  std::unique_ptr<std::thread> thread_;
};

}  // namespace costep::detail
