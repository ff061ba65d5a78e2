#pragma once

#include "costep/comm/local/arena.h"
#include "costep/comm/local/mailbox.h"

namespace costep::detail {

/// Collectives between the ranks of one host.
///
/// In the first round of a call the ranks compare their statements, and choose
/// one of three routes:
///
///   inline   the data is small, and came with the first round;
///   direct   every rank can reach the others' tensors, which are in one block
///            of the arena or in one process; a last round releases them;
///   staged   the data passes through the desks, a window a round.
class LocalBackend final : public Backend {
 public:
  explicit LocalBackend(std::shared_ptr<RoundBarrier> rounds);
  ~LocalBackend() override;

  std::string_view name() const override { return "local"; }
  void barrier(Call& call) override;
  void broadcast(Call& call, const Piece& data, int root) override;
  void all_reduce(Call& call, const Piece& data) override;
  void all_gather(Call& call, Pieces outputs, const Piece& input) override;
  void reduce_scatter(Call& call, const Piece& output, Pieces inputs) override;
  void all_to_all(Call& call, Pieces outputs, Pieces inputs) override;
  void start(Transfer transfer, Completion& completion) override;
  Allocation allocate(Call& call, std::int64_t bytes) override;
  void check_alive(std::span<const int> ranks) override;
  void leave() override { rounds_->leave(); }
  void abort(const std::string& reason) noexcept override;

 private:
  enum class Route : std::uint8_t { kInline, kDirect, kStaged };

  /// What a rank contributes to a call.
  struct Offer {
    Sizes sizes;
    bool pairwise = false;
    Pieces sends;     ///< a piece for each rank, or one for all of them
    Pieces receives;  ///< only to find the block of a rank that sends nothing
  };

  /// Takes the window [offset, offset + bytes) of every rank's piece for this
  /// rank, from the addresses in `sources_`.
  using Consume =
      c10::function_ref<void(std::int64_t offset, std::int64_t bytes)>;

  void poll_interrupt(const Call& call);
  Route open(Call& call, const Offer& offer);
  Arena::Place locate(const Offer& offer) const;
  std::int64_t window_of(Pieces sends) const;
  void stage(Pieces sends, std::int64_t offset) const;
  void find_staged(Pieces sends, std::int64_t offset);
  void find_direct(Pieces sends);
  void access_directly(Call& call, c10::function_ref<void()> access);
  void pull(Call& call, const Offer& offer, Route route, Consume consume);
  void move(Call& call, const Offer& offer);
  void reduce(const Call& call, std::span<const std::intptr_t> targets,
              std::int64_t bytes) const;
  void all_reduce_staged(Call& call, const Piece& data);

  std::shared_ptr<RoundBarrier> rounds_;
  const int rank_;
  const int size_;
  const kernels::Isa isa_ = kernels::choose_isa();
  Arena arena_;
  std::shared_ptr<Mailbox> mailbox_;
  Clock::time_point polled_ = Clock::now();

  // Of the call in progress.
  std::vector<Statement> statements_;
  std::vector<std::intptr_t> sources_;
  Arena::Place place_;
};

}  // namespace costep::detail
