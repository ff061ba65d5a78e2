#include "costep/comm/local/local_backend.h"

#include "costep/comm/local/copy.h"

namespace costep::detail {
namespace {

/// Up to here, a copy costs less than another round.
constexpr std::int64_t kInlineBytes = 8192;

std::intptr_t address(const std::byte* pointer) {
  return reinterpret_cast<std::intptr_t>(pointer);
}

const std::byte* pointer(std::intptr_t address) {
  return kernels::displace<const std::byte>(nullptr, address);
}

/// The share of `whole` that `rank` reduces. Shares start on cache lines.
Piece share_of(const Piece& whole, int rank, int size) {
  const std::int64_t each =
      round_up((whole.bytes + size - 1) / size, kCacheLine);
  return whole.window(rank * each, each);
}

}  // namespace

LocalBackend::LocalBackend(std::shared_ptr<RoundBarrier> rounds)
    : rounds_(std::move(rounds)),
      rank_(rounds_->rank()),
      size_(rounds_->size()),
      arena_(rounds_->layout().end),
      mailbox_(std::make_shared<Mailbox>(rounds_)),
      statements_(size_),
      sources_(size_) {}

LocalBackend::~LocalBackend() {
  mailbox_->stop();
  rounds_->leave();
}

Arena::Place LocalBackend::locate(const Offer& offer) const {
  if (rounds_->one_process()) {
    return {.block = 0};  // all of memory, with addresses as offsets
  }
  const auto filled = [](const Piece& piece) { return piece.bytes > 0; };
  for (const Pieces pieces : {offer.sends, offer.receives}) {
    if (const auto first = std::ranges::find_if(pieces, filled);
        first != pieces.end()) {
      const Arena::Place place = arena_.find(*first);
      const auto inside = [&](const Piece& piece) {
        return !filled(piece) || place.holds(piece);
      };
      return std::ranges::all_of(offer.sends, inside) ? place : Arena::Place{};
    }
  }
  return {};
}

/// Nothing else can stop thread ranks that keep in step, and so never wait.
void LocalBackend::poll_interrupt(const Call& call) {
  if (rounds_->one_process() && *call.interrupt &&
      Clock::now() - polled_ >= Deadline::kSlice) {
    polled_ = Clock::now();
    (*call.interrupt)();
  }
}

LocalBackend::Route LocalBackend::open(Call& call, const Offer& offer) {
  poll_interrupt(call);
  const std::int64_t small = std::min(kInlineBytes, window_of(offer.sends));
  Post& post = rounds_->next_post();
  post.signature = call.signature;
  post.size_count = offer.sizes.size();
  post.staged = std::ranges::all_of(
      offer.sends, [&](const Piece& piece) { return piece.bytes <= small; });
  place_ = locate(offer);
  post.block = place_.block;
  std::int64_t* offsets = std::ranges::copy(offer.sizes, post.table()).out;
  for (const Piece& piece : offer.sends) {
    *offsets++ = address(piece.data) - address(place_.own);
  }
  if (post.staged) {
    stage(offer.sends, 0);
  }

  rounds_->round(call);

  bool staged = true;
  bool direct = place_.block != Post::kNowhere;
  for (int peer = 0; peer < size_; ++peer) {
    Post& theirs = rounds_->last_post(peer);
    statements_[peer] = {rounds_->name(peer),
                         theirs.signature,
                         {theirs.table(), theirs.size_count}};
    staged = staged && theirs.staged;
    direct = direct && theirs.block == place_.block;
  }
  check_agreement(statements_, offer.pairwise);
  if (staged) {
    return Route::kInline;
  }
  return direct ? Route::kDirect : Route::kStaged;
}

std::int64_t LocalBackend::window_of(Pieces sends) const {
  return rounds_->layout().slot * (sends.size() == 1 ? size_ : 1);
}

void LocalBackend::stage(Pieces sends, std::int64_t offset) const {
  const std::int64_t window = window_of(sends);
  const std::int64_t whole = total_bytes(sends);
  for (int to = 0; to < std::ssize(sends); ++to) {
    if (to != rank_ || (sends.size() == 1 && size_ > 1)) {
      const Piece part = sends[to].window(offset, window);
      copy_part({rounds_->next_staging() + to * window, part.bytes}, part.data,
                whole);
    }
  }
}

void LocalBackend::find_staged(Pieces sends, std::int64_t offset) {
  const int own = sends.size() == 1 ? 0 : rank_;
  for (int peer = 0; peer < size_; ++peer) {
    sources_[peer] =
        address(rounds_->last_staging(peer)) + own * rounds_->layout().slot;
  }
  sources_[rank_] = address(sends[own].data) + offset;
}

void LocalBackend::find_direct(Pieces sends) {
  const int own = sends.size() == 1 ? 0 : rank_;
  for (int peer = 0; peer < size_; ++peer) {
    Post& theirs = rounds_->last_post(peer);
    sources_[peer] = address(place_.own) + (peer - rank_) * place_.stride +
                     theirs.table()[theirs.size_count + own];
  }
}

void LocalBackend::access_directly(Call& call,
                                   c10::function_ref<void()> access) {
  rounds_->touch(access);
  rounds_->round(call);
}

void LocalBackend::pull(Call& call, const Offer& offer, Route route,
                        Consume consume) {
  const std::int64_t window = window_of(offer.sends);
  if (route == Route::kInline) {
    find_staged(offer.sends, 0);
    consume(0, window);
    return;
  }
  std::int64_t longest = 0;
  for (const Statement& statement : statements_) {
    longest = std::max(longest, std::ranges::max(statement.sizes));
  }
  if (route == Route::kDirect) {
    find_direct(offer.sends);
    access_directly(call, [&] { consume(0, longest); });
    return;
  }
  for (std::int64_t offset = 0; offset < longest; offset += window) {
    stage(offer.sends, offset);
    rounds_->round(call);
    find_staged(offer.sends, offset);
    consume(offset, window);
  }
}

/// Copies each rank's piece for this rank into `offer.receives`.
void LocalBackend::move(Call& call, const Offer& offer) {
  const std::int64_t whole = total_bytes(offer.receives);
  pull(call, offer, open(call, offer),
       [&](std::int64_t offset, std::int64_t bytes) {
         // Each rank starts with itself, so that they do not all read the same
         // peer.
         for (int step = 0; step < size_; ++step) {
           const int peer = (rank_ + step) % size_;
           copy_part(offer.receives[peer].window(offset, bytes),
                     pointer(sources_[peer]), whole);
         }
       });
}

void LocalBackend::reduce(const Call& call,
                          std::span<const std::intptr_t> targets,
                          std::int64_t bytes) const {
  kernels::reduce(isa_, call.reduction(), call.signature.dtype, sources_,
                  targets, bytes / call.item_bytes());
}

void LocalBackend::barrier(Call& call) { open(call, {}); }

void LocalBackend::broadcast(Call& call, const Piece& data, int root) {
  const Piece sent = rank_ == root ? data : Piece{};
  PieceList receives = no_pieces(size_);
  receives[root] = data;
  move(call,
       {.sizes = {data.bytes}, .sends = {&sent, 1}, .receives = receives});
}

void LocalBackend::all_gather(Call& call, Pieces outputs, const Piece& input) {
  move(call,
       {.sizes = sizes_of(outputs), .sends = {&input, 1}, .receives = outputs});
}

void LocalBackend::all_to_all(Call& call, Pieces outputs, Pieces inputs) {
  move(call, {.sizes = sizes_of(inputs, outputs),
              .pairwise = true,
              .sends = inputs,
              .receives = outputs});
}

void LocalBackend::reduce_scatter(Call& call, const Piece& output,
                                  Pieces inputs) {
  const Offer offer{.sizes = sizes_of(inputs), .sends = inputs};
  pull(call, offer, open(call, offer),
       [&](std::int64_t offset, std::int64_t bytes) {
         const Piece part = output.window(offset, bytes);
         reduce(call, std::array{address(part.data)}, part.bytes);
       });
}

void LocalBackend::all_reduce(Call& call, const Piece& data) {
  const Offer offer{.sizes = {data.bytes}, .sends = {&data, 1}};
  const Route route = open(call, offer);
  if (route == Route::kInline) {
    find_staged(offer.sends, 0);
    reduce(call, std::array{address(data.data)}, data.bytes);
  } else if (route == Route::kDirect) {
    // Each rank reduces its share of every copy, and writes it to every copy.
    const Piece share = share_of(data, rank_, size_);
    find_direct(offer.sends);
    for (std::intptr_t& source : sources_) {
      source += address(share.data) - address(data.data);
    }
    access_directly(call, [&] { reduce(call, sources_, share.bytes); });
  } else {
    all_reduce_staged(call, data);
  }
}

/// For each window, a round that hands out the shares and one that returns
/// them. A result overwrites the staged values that it came from: a cache line
/// then always has one owner, who reads it and writes it.
void LocalBackend::all_reduce_staged(Call& call, const Piece& data) {
  const std::int64_t slot = rounds_->layout().slot;
  const std::int64_t window = slot * size_;
  const auto share = [&](std::int64_t offset, int rank) {
    return share_of(data.window(offset, window), rank, size_);
  };
  const auto turn_slots = [&](bool drain, std::int64_t next) {
    for (int step = 1; step < size_; ++step) {
      const int peer = (rank_ + step) % size_;
      drain_and_refill(rounds_->next_staging() + peer * slot,
                       drain ? share(next - window, peer) : Piece{},
                       share(next, peer));
    }
  };
  turn_slots(/*drain=*/false, 0);
  for (std::int64_t offset = 0; offset < data.bytes; offset += window) {
    rounds_->round(call);
    const Piece own = share(offset, rank_);
    for (int peer = 0; peer < size_; ++peer) {
      sources_[peer] =
          address(peer == rank_ ? own.data
                                : rounds_->last_staging(peer) + rank_ * slot);
    }
    reduce(call, sources_, own.bytes);
    rounds_->round(call);
    turn_slots(/*drain=*/true, offset + window);
  }
}

void LocalBackend::start(Transfer transfer, Completion& completion) {
  mailbox_->start(std::move(transfer), completion);
}

Allocation LocalBackend::allocate(Call& call, std::int64_t bytes) {
  open(call, {.sizes = {bytes}});
  return arena_.allocate(*rounds_, call, bytes);
}

void LocalBackend::check_alive(std::span<const int> ranks) {
  for (int peer = 0; peer < size_; ++peer) {
    if (std::ranges::count(ranks, rounds_->name(peer)) > 0) {
      if (const std::string why = rounds_->absence(peer); !why.empty()) {
        throw CommError(why);
      }
    }
  }
  if (rounds_->failed()) {
    throw CommError(rounds_->reason());
  }
}

void LocalBackend::abort(const std::string& reason) noexcept {
  rounds_->fail(reason);
  rounds_->await_untouched();
}

}  // namespace costep::detail
