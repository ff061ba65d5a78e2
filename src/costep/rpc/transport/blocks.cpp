#include "costep/rpc/transport/blocks.h"

#include <c10/core/CPUAllocator.h>
#include <sys/stat.h>

#include <atomic>
#include <cstring>

#include "costep/comm/local/socket.h"
#include "costep/detail/rpc/bytes.h"
#include "costep/rpc/transport/buffer_pool.h"

namespace costep::rpc::detail {
namespace {

using costep::detail::Clock;
using costep::detail::Mapping;

constexpr uint64_t kSmallestArray = 64 << 10;
constexpr size_t kMostBlocks = 1024;
constexpr int64_t kDataOffset = costep::detail::kCacheLine;

// The kernel allows a process about 65000 mappings, so one that keeps many
// received tensors has the later ones copied out.
constexpr int kMostHeld = 8192;
std::atomic<int> held_in_process = 0;

enum Turn : uint32_t { kSent, kHeld, kFree, kRetired };

// Sequentially consistent, so that the sender's next write follows the
// receiver's last access.
std::atomic_ref<uint32_t> turn_of(std::byte* block) {
  return std::atomic_ref(*reinterpret_cast<uint32_t*>(block));
}

bool pass_turn(std::byte* block, uint32_t from, Turn to) {
  return turn_of(block).compare_exchange_strong(from, to);
}

/// A tensor's hold on its block.
struct Tenancy {
  explicit Tenancy(std::shared_ptr<Mapping> block) : block(std::move(block)) {
    ++held_in_process;
  }
  ~Tenancy() {
    --held_in_process;
    // A forked child shares the block with a parent that may still use it.
    if (getpid() == process) {
      pass_turn(block->data(), kHeld, kFree);
    }
  }

  std::shared_ptr<Mapping> block;
  pid_t process = getpid();
};

}  // namespace

void BlockSource::Lease::Cancel::operator()(std::byte*) const {
  pass_turn(mapping->data(), kSent, kFree);
}

BlockSource::Lease BlockSource::lease(uint64_t bytes) {
  if (bytes < kSmallestArray) {
    return {};
  }
  const auto size = kDataOffset + static_cast<int64_t>(size_class(bytes));
  const auto lease_of = [](Block& block) {
    block.leased = Clock::now();
    return Lease{
        block.id,
        {block.mapping->data() + kDataOffset, Lease::Cancel{block.mapping}}};
  };
  std::unique_lock lock(mutex_);
  for (auto [it, end] = blocks_.equal_range(size); it != end; ++it) {
    if (pass_turn(it->second.mapping->data(), kFree, kSent)) {
      return lease_of(it->second);
    }
  }
  if (blocks_.size() >= kMostBlocks) {
    return {};
  }
  lock.unlock();
  try {
    const costep::detail::Segment segment(size);
    segment.reserve(0, size);
    auto mapping = std::make_shared<Mapping>(segment.descriptor(), 0, size);
    lock.lock();
    costep::detail::send_descriptor(socket_, segment.descriptor());
    return lease_of(
        blocks_.emplace(size, Block{++last_id_, std::move(mapping)})->second);
  } catch (const CommError&) {
    return {};
  }
}

void BlockSource::trim(bool receiver_is_dead) {
  const std::lock_guard lock(mutex_);
  const auto stale = Clock::now() - kKeepUnusedFor;
  std::erase_if(blocks_, [&](const auto& entry) {
    std::byte* block = entry.second.mapping->data();
    return entry.second.leased < stale &&
           (pass_turn(block, kHeld, kRetired) ||
            pass_turn(block, kFree, kRetired) || receiver_is_dead);
  });
}

c10::Storage BlockSink::take(uint32_t id, uint64_t bytes) {
  while (last_id_ < id) {
    ++last_id_;  // Even if its descriptor is lost for want of a free number.
    const auto descriptor = costep::detail::receive_descriptor(socket_);
    struct stat status{};
    if (fstat(descriptor.get(), &status) != 0) {
      --last_id_;
      break;
    }
    blocks_[last_id_] =
        std::make_shared<Mapping>(descriptor.get(), 0, status.st_size);
  }
  const auto found = blocks_.find(id);
  wire::require(
      found != blocks_.end() &&
          std::cmp_less_equal(kDataOffset + bytes, found->second->bytes()) &&
          pass_turn(found->second->data(), kSent, kHeld),
      "a tensor names shared memory that was not sent");
  std::byte* data = found->second->data() + kDataOffset;
  c10::DataPtr pointer(
      data, new Tenancy(found->second),
      [](void* tenancy) { delete static_cast<Tenancy*>(tenancy); }, c10::kCPU);
  if (held_in_process > kMostHeld) {
    c10::DataPtr copy = c10::GetCPUAllocator()->allocate(bytes);
    std::memcpy(copy.get(), data, bytes);
    pointer = std::move(copy);
  }
  return {c10::Storage::use_byte_size_t(), bytes, std::move(pointer),
          c10::GetCPUAllocator(), /*resizable=*/true};
}

void BlockSink::trim() {
  std::erase_if(blocks_, [](const auto& entry) {
    return turn_of(entry.second->data()) == kRetired;
  });
}

}  // namespace costep::rpc::detail
