#pragma once

#include <limits>
#include <memory>
#include <string_view>

#include "costep/comm/call.h"
#include "costep/comm/completion.h"
#include "costep/comm/feed.h"

namespace costep::detail {

/// The highest tag of a user's message. The network takes those above it.
inline constexpr int kMaxTag = std::numeric_limits<int>::max() - (1 << 16);

/// One send or receive.
struct Transfer {
  bool sending;
  Piece piece;
  c10::ScalarType dtype;
  int peer;  ///< negative for any source
  int tag;
  std::chrono::milliseconds timeout;

  /// Called once, on any thread, with the error or the peer.
  std::function<void(const std::exception_ptr&, int)> done;

  /// "a send to rank 1 with tag 0".
  std::string describe() const {
    return (sending ? "a send to " : "a receive from ") +
           (peer < 0 ? "any rank" : "rank " + std::to_string(peer)) +
           " with tag " + std::to_string(tag);
  }

  /// Why this receive of `rank` cannot take what `source` sends.
  std::string mismatch(int source, int rank, std::int64_t sent_bytes,
                       c10::ScalarType sent_dtype) const {
    return c10::str("the ranks disagree: with tag ", tag, ", rank ", source,
                    " sends ", sent_bytes / c10::elementSize(sent_dtype),
                    " elements of ", sent_dtype, " to rank ", rank,
                    ", which expects ", piece.bytes / c10::elementSize(dtype),
                    " of ", dtype);
  }
};

/// The memory behind a SharedBlock.
struct Allocation {
  std::shared_ptr<std::byte> data;
  std::vector<std::ptrdiff_t> copies;
};

/// Moves bytes between ranks. Group has checked the arguments, and makes one
/// collective call at a time. Lists have a piece a rank, possibly empty. No
/// input overlaps an output, except that a rank's own two may be the same.
///
/// An exception from a collective is followed by abort().
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual std::string_view name() const = 0;

  virtual void barrier(Call& call) = 0;
  virtual void broadcast(Call& call, const Piece& data, int root) = 0;
  virtual void all_reduce(Call& call, const Piece& data) = 0;
  virtual void all_gather(Call& call, Pieces outputs, const Piece& input) = 0;
  virtual void reduce_scatter(Call& call, const Piece& output,
                              Pieces inputs) = 0;
  virtual void all_to_all(Call& call, Pieces outputs, Pieces inputs) = 0;

  /// One all-reduce of a whole feed. Only our own back ends between hosts have
  /// it.
  virtual void all_reduce_fed(Call& /*call*/, const Feed& /*feed*/) {
    TORCH_INTERNAL_ASSERT(false, name(), " takes no feed");
  }

  /// Starts a transfer, from any thread. `completion` is what its waiter holds.
  virtual void start(Transfer transfer, Completion& completion) = 0;

  /// Shared memory, or nothing if the ranks share none.
  virtual Allocation allocate(Call& /*call*/, std::int64_t /*bytes*/) {
    return {};
  }

  /// Throws if the group is known to have failed, or one of `ranks` to be gone.
  virtual void check_alive(std::span<const int> /*ranks*/) {}

  /// Tells the ranks on this host that this one makes no more calls.
  virtual void leave() {}

  /// Ends the waits of every rank with `reason`. Any thread may call this.
  virtual void abort(const std::string& reason) noexcept = 0;
};

}  // namespace costep::detail
