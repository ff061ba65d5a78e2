#pragma once

// Uneven inputs. While ranks may run out, each piece of communication, such as
// a backward pass or a step, is an *event*. The ranks that have inputs announce
// it. The others are *idle*: they learn which it is, and repeat it.

#include "costep/comm/group.h"

namespace costep::detail {

/// Which ranks have inputs for an event.
struct Quorum {
  int root = 0;         ///< one of them, whose settings and buffers count
  bool here = true;     ///< whether this rank has
  bool full = true;     ///< whether all have
  double weight = 1.0;  ///< multiplies the average over all ranks
};

/// The events of one channel. A key is any address that names an event on this
/// rank. All ranks enrol the same events in the same order.
class Joiner {
 public:
  struct Options {
    bool enabled = false;
    bool divide_by_initial_world_size = true;
    std::function<void()> notify;  ///< called before this rank announces
  } options;

  explicit Joiner(Group channel) : channel_(std::move(channel)) {}

  const Group& channel() const { return channel_; }

  /// Adds an event for as long as `owner` lives. An idle rank takes part in it
  /// by calling `repeat`, which must announce it as the other ranks did.
  void enrol(const void* key, const char* name, std::weak_ptr<void> owner,
             std::function<void()> repeat);
  void withdraw(const void* key);
  bool has(const void* key) const { return find(key) >= 0; }

  /// Sends nothing unless enabled. If a rank is idle, all ranks refuse an event
  /// that is not enrolled.
  Quorum announce(const void* key);

  /// An idle rank's part in the next event. False if all ranks are idle.
  bool follow();

 private:
  struct Event {
    const void* key;
    const char* name;
    std::weak_ptr<void> owner;
    std::function<void()> repeat;
  };

  std::int64_t find(const void* key) const;
  Quorum exchange(std::int64_t& event) const;

  Group channel_;
  std::vector<Event> events_;
  std::optional<Quorum> repeating_;
};

/// Runs communication that follows a backward pass. If it fails, the error says
/// how to train on uneven inputs, which is the usual cause.
auto blame_uneven_inputs(const auto& communicate) try {
  return communicate();
} catch (const CommError& error) {
  throw CommError(c10::str(
      error.what(),
      " (DistributedDataParallel was averaging gradients; if the ranks have "
      "different numbers of batches, run the loop under its join())"));
}

/// Gives the idle ranks the root's weights, which its loop may have edited.
void share_weights(const Group& channel, const Quorum& quorum,
                   at::TensorList params);

/// The same, and the root's `.grad`, which it may have clipped or accumulated
/// since they were averaged.
void share_gradients(const Group& channel, const Quorum& quorum,
                     at::TensorList params);

}  // namespace costep::detail
