#include "costep/rpc/transport/blocks.h"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <unordered_set>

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
constexpr size_t kMostHeld = 8192;

enum Turn : uint32_t { kSent, kHeld, kFree, kRetired };

// Sequentially consistent, so that the sender's next write follows the
// receiver's last access.
std::atomic_ref<uint32_t> turn_of(std::byte* block) {
  return std::atomic_ref(*reinterpret_cast<uint32_t*>(block));
}

bool pass_turn(std::byte* block, uint32_t from, Turn to) {
  return turn_of(block).compare_exchange_strong(from, to);
}

}  // namespace

/// The receiver's two mappings of a block: the shared one, and a private spare.
class ReceivedBlock {
 public:
  ReceivedBlock(int descriptor, int64_t bytes)
      : mapping(descriptor, 0, bytes),
        spare_(mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_NORESERVE, descriptor, 0)) {
    if (spare_ == MAP_FAILED) {
      costep::detail::throw_errno("cannot map a block of shared memory");
    }
  }
  ReceivedBlock(const ReceivedBlock&) = delete;
  ReceivedBlock& operator=(const ReceivedBlock&) = delete;
  ~ReceivedBlock() {
    if (spare_ != nullptr) {
      munmap(spare_, mapping.bytes());
    }
  }

  /// Moves the spare over the shared mapping. Other threads may use the tensor
  /// meanwhile: the move is atomic, and the spare shows their earlier writes.
  void make_private() {
    if (spare_ != nullptr) {
      turn_of(mapping.data()) = kRetired;
      if (mremap(spare_, mapping.bytes(), mapping.bytes(),
                 MREMAP_MAYMOVE | MREMAP_FIXED, mapping.data()) != MAP_FAILED) {
        spare_ = nullptr;
      }
    }
  }

  const Mapping mapping;

 private:
  void* spare_;
};

namespace {

/// The blocks under the living tensors of this process.
struct Held {
  Held() {
    const auto unlock = [] { get().mutex.unlock(); };
    pthread_atfork(
        [] {
          get().mutex.lock();
          std::ranges::for_each(get().blocks, &ReceivedBlock::make_private);
        },
        unlock, unlock);
  }

  /// It is never destroyed, since a tensor may outlive any static object.
  static Held& get() {
    static Held* const held = new Held;
    return *held;
  }

  std::mutex mutex;
  std::unordered_set<ReceivedBlock*> blocks;
};

/// A tensor's hold on its block.
struct Tenancy {
  explicit Tenancy(std::shared_ptr<ReceivedBlock> own) : block(std::move(own)) {
    Held& held = Held::get();
    const std::lock_guard lock(held.mutex);
    held.blocks.insert(block.get());
    is_one_too_many = held.blocks.size() > kMostHeld;
  }
  Tenancy(const Tenancy&) = delete;
  Tenancy& operator=(const Tenancy&) = delete;
  ~Tenancy() {
    Held& held = Held::get();
    const std::lock_guard lock(held.mutex);
    held.blocks.erase(block.get());
    pass_turn(block->mapping.data(), kHeld, kFree);
  }

  std::shared_ptr<ReceivedBlock> block;
  bool is_one_too_many;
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
           (turn_of(block) == kRetired || pass_turn(block, kHeld, kRetired) ||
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
        std::make_shared<ReceivedBlock>(descriptor.get(), status.st_size);
  }
  const auto found = blocks_.find(id);
  wire::require(found != blocks_.end() &&
                    std::cmp_less_equal(kDataOffset + bytes,
                                        found->second->mapping.bytes()) &&
                    pass_turn(found->second->mapping.data(), kSent, kHeld),
                "a tensor names shared memory that was not sent");
  std::byte* data = found->second->mapping.data() + kDataOffset;
  auto* tenancy = new Tenancy(found->second);
  c10::DataPtr pointer(
      data, tenancy, [](void* own) { delete static_cast<Tenancy*>(own); },
      c10::kCPU);
  if (tenancy->is_one_too_many) {
    c10::DataPtr copy = c10::GetCPUAllocator()->allocate(bytes);
    std::memcpy(copy.get(), data, bytes);
    pointer = std::move(copy);
  }
  return {c10::Storage::use_byte_size_t(), bytes, std::move(pointer),
          c10::GetCPUAllocator(), /*resizable=*/true};
}

void BlockSink::trim() {
  std::erase_if(blocks_, [](const auto& entry) {
    return turn_of(entry.second->mapping.data()) == kRetired;
  });
}

}  // namespace costep::rpc::detail
