#pragma once

#include "costep/comm/network/backends.h"
#include "costep/comm/network/c10d_versions.h"
#include "costep/error.h"

namespace costep::detail {

class Inbox;

/// Collectives through a c10d process group.
///
/// Only a foreign group's plain sums use its own reduction. Everything else
/// moves bytes and reduces with our kernels: that serves every dtype and
/// operation, and Gloo's reduce-scatter would send twice as much.
class C10dBackend final : public NetworkBackend {
 public:
  /// `own_gloo` says that the group is Gloo's, and that abort() may close it.
  /// `via` is a GPU, for a group that takes tensors only there.
  C10dBackend(c10::intrusive_ptr<c10d::ProcessGroup> group, bool own_gloo,
              std::optional<c10::Device> via = std::nullopt);

  std::string_view name() const override { return "c10d"; }
  void barrier(Call& call) override;
  void broadcast(Call& call, const Piece& data, int root) override;
  void all_reduce(Call& call, const Piece& data) override;
  void all_gather(Call& call, Pieces outputs, const Piece& input) override;
  void reduce_scatter(Call& call, const Piece& output, Pieces inputs) override;
  void all_to_all(Call& call, Pieces outputs, Pieces inputs) override;
  void start(Transfer transfer, Completion& completion) override;
  void abort(const std::string& reason) noexcept override;

  /// Only for our own Gloo.
  void all_reduce_fed(Call& call, const Feed& feed) override;
  std::shared_ptr<Completion> start_notices(const Call& call, Pieces outputs,
                                            const Piece& input) override;
  void await(Call& call, Completion& exchange) override;

 private:
  /// Starts one c10d call with `options`, and waits for it.
  template <class Options, class Launch>
  void run(Call& call, Options options, const Launch& launch);

  std::shared_ptr<Completion> start_swap(const Call& call, Pieces outputs,
                                         Pieces inputs, int tag);

  /// Waits until `has_ended`, which waits for a slice at most.
  void await(Call& call, c10::function_ref<bool()> has_ended) const;

  Clock::duration time_round_trip(Call& call);

  /// Throws if the time is up, or the group has been aborted.
  void check_time(const Call& call, Deadline& deadline) const;

  /// `tensor`, or a copy of it that the group can take.
  at::Tensor reachable(const at::Tensor& tensor) const {
    return via_ ? tensor.to(*via_) : tensor;
  }

  c10::intrusive_ptr<c10d::ProcessGroup> group_;
  const int rank_;
  const int size_;
  const bool own_gloo_;
  const std::optional<c10::Device> via_;
  const kernels::Isa isa_ = kernels::choose_isa();
  std::atomic<bool> aborted_ = false;

  // From the first pipeline on.
  std::shared_ptr<Inbox> inbox_;
  Clock::duration round_trip_{};
};

/// An exception of c10d's as ours.
CommError failure_of(const std::exception& error);

/// A timeout as c10d takes it, which has no way to say "none".
std::chrono::milliseconds c10d_timeout(std::chrono::milliseconds timeout);

}  // namespace costep::detail
