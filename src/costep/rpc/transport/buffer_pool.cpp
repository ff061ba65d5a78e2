#include "costep/rpc/transport/buffer_pool.h"

#include <c10/core/CPUAllocator.h>

#include <bit>
#include <vector>

#include "costep/base/pages.h"

namespace costep::rpc::detail {
namespace {

// The allocator reuses what is smaller.
constexpr size_t kSmallestSpare = 1 << 20;
constexpr size_t kMostSpareBytes = 1 << 30;

}  // namespace

uint64_t size_class(uint64_t bytes) {
  const uint64_t step = std::max<uint64_t>(std::bit_floor(bytes) / 4, 1);
  return (bytes + step - 1) / step * step;
}

/// A tensor's hold on its memory.
struct BufferPool::Loan {
  static void end(void* pointer) {
    const std::unique_ptr<Loan> loan(static_cast<Loan*>(pointer));
    if (const auto buffers = loan->lender.lock()) {
      buffers->put(loan->bytes, std::move(loan->memory));
    }
  }

  std::weak_ptr<BufferPool> lender;
  size_t bytes;
  c10::DataPtr memory;
};

template <class T>
T BufferPool::take(size_t bytes) {
  const std::lock_guard lock(mutex_);
  std::deque<Spare>& shelf = shelves_[{Memory(T()).index(), bytes}];
  if (shelf.empty()) {
    return {};
  }
  T memory = std::get<T>(std::move(shelf.back().memory));
  shelf.pop_back();
  bytes_ -= bytes;
  return memory;
}

void BufferPool::put(size_t bytes, Memory memory) {
  if (getpid() != process_) {
    return;  // A forked child may have inherited the mutex locked.
  }
  const std::lock_guard lock(mutex_);
  if (!closed_ && bytes_ + bytes <= kMostSpareBytes) {
    std::deque<Spare>& shelf = shelves_[{memory.index(), bytes}];
    shelf.push_back({std::move(memory), costep::detail::Clock::now()});
    bytes_ += bytes;
  }
}

std::string BufferPool::frame(size_t bytes) {
  auto frame = take<std::string>(bytes);
  frame.clear();
  frame.reserve(bytes);
  return frame;
}

void BufferPool::recycle(std::string frame) {
  const size_t bytes = frame.capacity();
  put(bytes, std::move(frame));
}

c10::Storage BufferPool::storage(size_t bytes) {
  c10::DataPtr memory;
  if (bytes < kSmallestSpare) {
    memory = c10::GetCPUAllocator()->allocate(bytes);
  } else {
    const size_t size = size_class(bytes);
    memory = take<c10::DataPtr>(size);
    if (!memory) {
      memory = costep::detail::allocate_pages(size);
    }
    void* data = memory.get();
    auto* loan = new Loan{weak_from_this(), size, std::move(memory)};
    memory = {data, loan, Loan::end, c10::kCPU};
  }
  return {c10::Storage::use_byte_size_t(), bytes, std::move(memory),
          c10::GetCPUAllocator(), /*resizable=*/true};
}

void BufferPool::trim(costep::detail::Clock::time_point stale) {
  std::vector<Memory> dropped;  // Dies after the lock.
  const std::lock_guard lock(mutex_);
  for (auto& [kind, shelf] : shelves_) {
    for (; !shelf.empty() && shelf.front().since < stale; shelf.pop_front()) {
      dropped.push_back(std::move(shelf.front().memory));
      bytes_ -= kind.second;
    }
  }
}

size_t BufferPool::bytes() {
  const std::lock_guard lock(mutex_);
  return bytes_;
}

void BufferPool::close() {
  {
    const std::lock_guard lock(mutex_);
    closed_ = true;
  }
  trim(costep::detail::Clock::time_point::max());
}

}  // namespace costep::rpc::detail
