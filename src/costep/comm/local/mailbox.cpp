#include "costep/comm/local/mailbox.h"

#include "costep/comm/local/copy.h"

namespace costep::detail {
namespace {

constexpr std::chrono::milliseconds kTick{1};

/// Calls `copy(place, done, count)` for the one or two runs of a ring's bytes
/// that make up `bytes` bytes from `position` on.
void for_runs(Ring& ring, std::int64_t capacity, std::int64_t position,
              std::int64_t bytes, const auto& copy) {
  for (std::int64_t done = 0; done < bytes;) {
    const std::int64_t start = (position + done) % capacity;
    const std::int64_t count = std::min(bytes - done, capacity - start);
    copy(ring.bytes() + start, done, count);
    done += count;
  }
}

/// Appends what fits of `from`, a part of `whole` bytes. At most a quarter of
/// the ring moves at a time, so that the two sides work at once.
std::int64_t push(Ring& ring, std::int64_t capacity, const void* from,
                  std::int64_t bytes, std::int64_t whole = 0) {
  const std::int64_t written = ring.written.load(std::memory_order_relaxed);
  bytes = std::min({bytes, capacity / 4, capacity - (written - ring.read)});
  for_runs(ring, capacity, written, bytes,
           [&](std::byte* place, std::int64_t done, std::int64_t count) {
             copy_part({place, count},
                       static_cast<const std::byte*>(from) + done, whole);
           });
  ring.written.store(written + bytes, std::memory_order_release);
  return bytes;
}

/// Removes what there is, up to `bytes`.
std::int64_t pop(Ring& ring, std::int64_t capacity, void* to,
                 std::int64_t bytes, std::int64_t whole = 0) {
  const std::int64_t read = ring.read.load(std::memory_order_relaxed);
  bytes = std::min({bytes, capacity / 4, ring.written - read});
  for_runs(ring, capacity, read, bytes,
           [&](const std::byte* place, std::int64_t done, std::int64_t count) {
             copy_part({static_cast<std::byte*>(to) + done, count}, place,
                       whole);
           });
  ring.read.store(read + bytes, std::memory_order_release);
  return bytes;
}

}  // namespace

void Mailbox::start(Transfer transfer, Completion& completion) {
  completion.help = [weak = weak_from_this()](const Completion& awaited) {
    if (const auto self = weak.lock()) {
      ++self->waiters_;
      self->drive([&] { return awaited.done(); }, true);
      --self->waiters_;
    }
  };
  {
    const std::lock_guard lock(mutex_);
    if (!thread_.started()) {
      lanes_.resize(rounds_->size());
      thread_.start([self = shared_from_this()] { self->serve(); });
    }
    ++pending_;
    ++started_;
    if (transfer.sending) {
      lanes_[transfer.peer].sends.push_back({std::move(transfer)});
    } else {
      receives_.push_back({std::move(transfer)});
    }
    if (std::exchange(parked_, false)) {
      wanted_.notify_one();
    }
  }
  advance();
}

void Mailbox::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wanted_.notify_one();
  thread_.join();
}

void Mailbox::serve() {
  constexpr int kIdleTicks = 100;
  std::unique_lock lock(mutex_);
  for (int idle = 0; !stopping_;) {
    const std::uint64_t seen = started_;
    if (idle >= kIdleTicks) {
      parked_ = true;
      wanted_.wait(lock, [&] { return !parked_ || stopping_; });
    } else {
      wanted_.wait_for(lock, kTick);
    }
    idle = seen == started_ && pending_ == 0 ? idle + 1 : 0;
    lock.unlock();
    const auto relieved = [&] { return pending_ == 0 || waiters_ > 0; };
    while (!relieved()) {
      drive(relieved, false);
    }
    lock.lock();
  }
}

/// Moves transfers until `satisfied`, or for about a slice.
void Mailbox::drive(c10::function_ref<bool()> satisfied, bool eager) {
  Seat& seat = rounds_->seat(rounds_->rank());
  for (const auto end = Clock::now() + Deadline::kSlice; Clock::now() < end;) {
    const std::uint32_t seen = seat.mail;
    advance();
    if (satisfied()) {
      return;
    }
    seat.mail_futex.wait([&] { return seat.mail != seen; }, eager,
                         rounds_->patience());
  }
}

void Mailbox::advance() {
  Ended ended;
  Ended failed;
  {
    const std::lock_guard lock(mutex_);
    // Look for absent peers first: what they sent before is then sure to be
    // read.
    std::vector<std::string> absences;
    if (const auto now = Clock::now(); now - inspected_ >= Deadline::kSlice) {
      inspected_ = now;
      for (int peer = 0; peer < rounds_->size(); ++peer) {
        absences.push_back(rounds_->absence(peer));
      }
    }
    for (int peer = 0; peer < rounds_->size() && !rounds_->failed(); ++peer) {
      write(peer, ended);
      read(peer, ended);
    }
    if (!absences.empty()) {
      for_each_pending([&](const Pending& pending) {
        if (const std::string why = trouble(pending, absences); !why.empty()) {
          rounds_->fail(why);
        }
      });
    }
    if (rounds_->failed()) {
      for_each_pending([&](Pending& pending) {
        failed.push_back(std::move(pending.transfer));
      });
      std::ranges::fill(lanes_, Lane{});
      receives_.clear();
      arrivals_.clear();
    }
  }
  for (Transfer& transfer : ended) {
    transfer.done(nullptr, transfer.peer);
  }
  for (Transfer& transfer : failed) {
    transfer.done(std::make_exception_ptr(CommError(rounds_->reason())), -1);
  }
  if (!ended.empty() || !failed.empty()) {
    pending_ -= static_cast<int>(ended.size() + failed.size());
    rounds_->notify(
        rounds_->rank());  // another thread may wait for one of them
  }
}

void Mailbox::write(int peer, Ended& ended) {
  constexpr auto kHeader = static_cast<std::int64_t>(sizeof(Header));
  const std::int64_t capacity = rounds_->layout().ring_bytes;
  Ring& ring = rounds_->ring(rounds_->rank(), peer);
  for (std::deque<Pending>& sends = lanes_[peer].sends; !sends.empty();) {
    Pending& send = sends.front();
    const Piece& piece = send.transfer.piece;
    const std::int64_t before = send.done;
    if (send.done == 0 && capacity - (ring.written - ring.read) >= kHeader) {
      const Header header{piece.bytes, send.transfer.tag, send.transfer.dtype};
      send.done = push(ring, capacity, &header, kHeader);
    }
    if (send.done > 0) {
      const Piece rest = piece.window(send.done - kHeader, piece.bytes);
      send.done += push(ring, capacity, rest.data, rest.bytes, piece.bytes);
    }
    if (send.done == before) {
      return;
    }
    rounds_->notify(peer);
    send.moved = Clock::now();
    if (send.done == kHeader + piece.bytes) {
      ended.push_back(std::move(send.transfer));
      sends.pop_front();
    }
  }
}

void Mailbox::read(int peer, Ended& ended) {
  const std::int64_t capacity = rounds_->layout().ring_bytes;
  Ring& ring = rounds_->ring(peer, rounds_->rank());
  auto& arriving = lanes_[peer].arriving;
  match(ended);
  // With nothing to wait for, the sender is left to wait instead of the heap to
  // grow.
  while (ring.written != ring.read &&
         std::cmp_greater(pending_.load(), ended.size()) &&
         !rounds_->failed()) {
    if (!arriving) {
      arriving = arrivals_.insert(arrivals_.end(), {peer});
      pop(ring, capacity, &(*arriving)->header, sizeof(Header));
    } else {
      Arrival& arrival = **arriving;
      if (arrival.receive) {
        arrival.receive->moved = Clock::now();
      } else if (!arrival.early) {
        arrival.early =
            std::make_unique_for_overwrite<std::byte[]>(arrival.header.bytes);
      }
      std::byte* to = arrival.receive ? arrival.receive->transfer.piece.data
                                      : arrival.early.get();
      arrival.read +=
          pop(ring, capacity, to + arrival.read,
              arrival.header.bytes - arrival.read, arrival.header.bytes);
    }
    rounds_->notify(peer);
    if ((*arriving)->read == (*arriving)->header.bytes) {
      arriving.reset();
    }
    match(ended);
  }
}

/// Gives arrivals their receives, oldest first, and ends those that are whole.
void Mailbox::match(Ended& ended) {
  for (auto arrival = arrivals_.begin(); arrival != arrivals_.end();) {
    const Header& header = arrival->header;
    const auto receive =
        arrival->receive
            ? receives_.end()
            : std::ranges::find_if(receives_, [&](const Pending& pending) {
                return pending.transfer.tag == header.tag &&
                       (pending.transfer.peer < 0 ||
                        pending.transfer.peer == arrival->source);
              });
    if (receive != receives_.end()) {
      Transfer& transfer = receive->transfer;
      if (transfer.piece.bytes != header.bytes ||
          transfer.dtype != header.dtype) {
        rounds_->fail(transfer.mismatch(arrival->source, rounds_->rank(),
                                        header.bytes, header.dtype));
        return;
      }
      transfer.peer = arrival->source;
      copy_into(transfer.piece.window(0, arrival->read), arrival->early.get());
      arrival->early = nullptr;
      arrival->receive = std::move(*receive);
      receives_.erase(receive);
    }
    if (arrival->receive && arrival->read == header.bytes) {
      ended.push_back(std::move(arrival->receive->transfer));
      arrival = arrivals_.erase(arrival);
    } else {
      ++arrival;
    }
  }
}

/// Why a transfer will never end; empty if it may.
std::string Mailbox::trouble(const Pending& pending,
                             const std::vector<std::string>& absences) const {
  const Transfer& transfer = pending.transfer;
  if (transfer.peer >= 0 && !absences[transfer.peer].empty()) {
    return absences[transfer.peer];
  }
  if (std::ranges::count(absences, "") == 1) {
    return "every other rank has left the group";
  }
  const auto waited = std::chrono::duration_cast<std::chrono::milliseconds>(
      Clock::now() - pending.moved);
  if (transfer.timeout.count() > 0 && waited >= transfer.timeout) {
    return c10::str("rank ", rounds_->rank(), " waited ",
                    transfer.timeout.count() / 1e3, " s in ",
                    transfer.describe());
  }
  return "";
}

void Mailbox::for_each_pending(c10::function_ref<void(Pending&)> visit) {
  for (Lane& lane : lanes_) {
    std::ranges::for_each(lane.sends, visit);
  }
  std::ranges::for_each(receives_, visit);
  for (Arrival& arrival : arrivals_) {
    if (arrival.receive) {
      visit(*arrival.receive);
    }
  }
}

}  // namespace costep::detail
