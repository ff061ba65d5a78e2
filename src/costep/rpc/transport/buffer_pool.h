#pragma once

#include <c10/core/Storage.h>
#include <unistd.h>

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <variant>

#include "costep/base/deadline.h"

namespace costep::rpc::detail {

/// How long memory that has carried a message waits for another.
inline constexpr auto kKeepUnusedFor = std::chrono::seconds(2);

/// `bytes`, rounded up to one of four sizes to each power of two. That wastes
/// at most a fifth.
uint64_t size_class(uint64_t bytes);

/// The memory of sent frames and of dead tensors, kept for the next messages:
/// to fault new memory in takes longer than to send what it holds. Any thread
/// may use it.
class BufferPool : public std::enable_shared_from_this<BufferPool> {
 public:
  /// An empty string with room for `bytes`, and the way back for one.
  std::string frame(size_t bytes);
  void recycle(std::string frame);

  /// Uninitialised storage. If it is large, its memory comes back by itself.
  c10::Storage storage(size_t bytes);

  /// Frees what has been unused since before `stale`.
  void trim(costep::detail::Clock::time_point stale);

  /// How much is kept.
  size_t bytes();

  /// Frees everything, and keeps nothing from now on.
  void close();

 private:
  using Memory = std::variant<std::string, c10::DataPtr>;
  using Kind = std::pair<size_t, size_t>;  // The alternative, and the size.
  struct Spare {
    Memory memory;
    costep::detail::Clock::time_point since;
  };
  struct Loan;

  /// An empty `T` if there is none.
  template <class T>
  T take(size_t bytes);
  void put(size_t bytes, Memory memory);

  const pid_t process_ = getpid();
  std::mutex mutex_;
  std::map<Kind, std::deque<Spare>> shelves_;  // The oldest are in front.
  size_t bytes_ = 0;
  bool closed_ = false;
};

}  // namespace costep::rpc::detail
