#pragma once

#include <optional>

#include "costep/base/streams.h"
#include "costep/comm/backend.h"
#include "costep/comm/bootstrap/store.h"
#include "costep/comm/options.h"
#include "costep/comm/sequencer.h"
#include "costep/comm/watch/slow_wait.h"

namespace costep::detail {

/// The options, checked, with what the environment adds to them.
GroupOptions resolve(GroupOptions options);

/// An error's message without its backtrace, for other ranks to quote.
std::string first_line_of(const std::exception_ptr& error);

/// Where a group comes from: none, or some `members` of a parent.
struct Origin {
  const GroupState* parent = nullptr;
  std::vector<int> members;
};

/// A group's place below the *job*, which is its topmost ancestor.
struct Lineage {
  std::optional<Store> store;  ///< the job's
  std::vector<int> ranks;      ///< the members' ranks in the job
  std::uint64_t id = 0;        ///< 0 for the job itself, or else random
  std::shared_ptr<Family> family = std::make_shared<Family>();
};

/// What the handles of one rank's group share.
class GroupState {
 public:
  GroupState(int rank, int size, std::unique_ptr<Backend> backend,
             std::optional<Store> store, GroupOptions options,
             const Origin& origin = {}, const std::string& token = {});
  GroupState(const GroupState&) = delete;
  GroupState& operator=(const GroupState&) = delete;
  ~GroupState();

  /// Joins the ranks that meet at `store`, on the back end that suits where
  /// they run. While it waits for them it calls `watch`, which may throw.
  static std::shared_ptr<GroupState> connect(const Store& store, int rank,
                                             int size, GroupOptions options,
                                             const Interrupt& watch,
                                             const Origin& origin = {});

  /// A group whose collectives check their arguments and do no more: they
  /// touch no element, and wait for nobody. It serves no other call.
  static std::shared_ptr<GroupState> rehearsal(int rank, int size);
  bool is_rehearsal() const { return backend == nullptr; }

  /// Runs `body` while no other call of this group runs.
  void in_turn(c10::function_ref<void()> body);

  /// Makes one collective call in its turn, and counts it. If `body` throws,
  /// the group fails. `device` is that of the pieces.
  void run(const Signature& signature, std::int64_t bytes,
           c10::function_ref<void(Backend&, Call&)> body,
           c10::Device device = c10::kCPU);

  /// The back end for GPU memory, and how subgroups get theirs.
  struct Direct {
    std::unique_ptr<Backend> backend;
    GpuBackend for_subgroups;
  };

  /// Null if GPU tensors pass through the host.
  const Direct* direct() const {
    return direct_.load(std::memory_order_acquire);
  }

  /// Gives the group that back end, unless it has one.
  void attach(std::unique_ptr<Backend> gpu_backend, GpuBackend for_subgroups);

  /// Fails the group. The first reason is kept.
  void fail(const std::string& reason);

  /// Fails the group because `error` ended `what`, and returns the exception to
  /// raise on this rank.
  std::exception_ptr fail(const std::string& what,
                          const std::exception_ptr& error);

  /// Finishes the calls made so far, and leaves, whatever handles remain.
  void leave();

  /// Runs `body` with `shape` added to what the ranks must agree on.
  void with_shape(c10::IntArrayRef shape, c10::function_ref<void()> body);

  /// A hook that throws if one of `ranks` is gone, or the user interrupts.
  Interrupt watch(std::vector<int> ranks) const;

  /// Throws if the group has failed.
  void check(Op op);

  /// Completes "a rank that is missing from the present call ...".
  std::string describe_last_call() const;

  const int rank;
  const int size;
  const GroupOptions options;
  const std::optional<Store> store;  ///< where subgroups meet
  const std::shared_ptr<Sequencer> sequencer = std::make_shared<Sequencer>();
  const std::unique_ptr<Backend> backend;
  SideStreams side_streams;
  std::atomic<std::chrono::milliseconds> timeout;
  const Lineage lineage;
  const std::shared_ptr<Meter> meter;
  const std::chrono::seconds slow_wait = slow_wait_limit();
  std::atomic<std::int64_t> collectives = 0;    ///< that have begun
  std::atomic<bool> carries_gradients = false;  ///< and no call of the user's

 private:
  std::atomic<std::int64_t> finished_ = 0;
  std::atomic<Op> last_op_ = Op::kBarrier;
  std::uint64_t shape_digest_ = 0;
  std::atomic<bool> left_ = false;
  std::atomic<bool> failed_ = false;
  std::mutex mutex_;
  std::string reason_;
  std::unique_ptr<Direct> own_direct_;
  std::atomic<const Direct*> direct_ = nullptr;
};

}  // namespace costep::detail
