#pragma once

#include <chrono>
#include <future>
#include <thread>

namespace costep::detail {

/// Runs a call that has no deadline and cannot be interrupted, on a thread that
/// is left behind unless its result is taken. The call must therefore own all
/// that it uses.
template <class Result>
class Abandonable {
 public:
  template <class Call>
  explicit Abandonable(Call call) {
    std::packaged_task<Result()> task(std::move(call));
    result_ = task.get_future();
    thread_ = std::thread(std::move(task));
  }
  Abandonable(const Abandonable&) = delete;
  Abandonable& operator=(const Abandonable&) = delete;
  ~Abandonable() {
    if (thread_.joinable()) {
      thread_.detach();
    }
  }

  bool ends_within(std::chrono::milliseconds time) const {
    return result_.wait_for(time) == std::future_status::ready;
  }

  /// What the call has returned, or thrown.
  Result take() {
    thread_.join();
    return result_.get();
  }

 private:
  std::future<Result> result_;
  std::thread thread_;
};

}  // namespace costep::detail
