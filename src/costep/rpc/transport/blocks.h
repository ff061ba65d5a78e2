#pragma once

// Large arrays travel on one host in *blocks* of shared memory. The sender
// copies an array into a block, and the receiver's tensor lives right there.
// When that tensor dies the block is free again, so steady traffic touches no
// new pages. A block's descriptor goes once over a Unix socket, ahead of the
// first packet that names it; blocks are numbered from 1 in that order.
//
// A word at the start of the block says whose turn it is:
//
//   free -> sent      the sender, before it writes
//   sent -> free      the sender, if the packet is not sent after all
//   sent -> held      the receiver, when the packet arrives
//   held -> free      the receiver, when the tensor dies
//   free or held -> retired    the sender, when it has not used it for a while
//   held -> retired   the receiver, when it forks
//
// A forked child must get a tensor as it gets any other: copied on write. So
// the receiver also maps each block privately, and before a fork that mapping
// takes the place of the shared one under each living tensor. The block is
// retired then, since pages that neither process has written are still shared.

#include <c10/core/Storage.h>

#include <map>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "costep/base/deadline.h"
#include "costep/comm/local/segment.h"

namespace costep::rpc::detail {

/// The blocks that one worker sends to another. Any thread may use it.
class BlockSource {
 public:
  /// A block that is being filled. It is free again unless it is sent.
  struct Lease {
    struct Cancel {
      void operator()(std::byte* data) const;
      std::shared_ptr<costep::detail::Mapping> mapping;
    };

    uint32_t id = 0;
    std::unique_ptr<std::byte, Cancel> data;
  };

  explicit BlockSource(costep::detail::Descriptor socket)
      : socket_(std::move(socket)) {}

  /// A block for `bytes`. It has no data if the array is small or shared memory
  /// is not to be had; the array then goes in frames.
  Lease lease(uint64_t bytes);

  /// Retires the blocks that have not been leased for a while. If the receiver
  /// is dead, that includes those it never took.
  void trim(bool receiver_is_dead);

 private:
  struct Block {
    uint32_t id;
    std::shared_ptr<costep::detail::Mapping> mapping;
    costep::detail::Clock::time_point leased;
  };

  costep::detail::Descriptor socket_;
  std::mutex mutex_;
  uint32_t last_id_ = 0;
  std::multimap<int64_t, Block> blocks_;  // By size.
};

class ReceivedBlock;

/// The blocks that one worker receives from another. For one thread.
class BlockSink {
 public:
  explicit BlockSink(costep::detail::Descriptor socket)
      : socket_(std::move(socket)) {}

  /// The storage of the array that was sent in block `id`.
  c10::Storage take(uint32_t id, uint64_t bytes);

  /// Forgets the retired blocks.
  void trim();

 private:
  costep::detail::Descriptor socket_;
  uint32_t last_id_ = 0;
  std::unordered_map<uint32_t, std::shared_ptr<ReceivedBlock>> blocks_;
};

}  // namespace costep::rpc::detail
