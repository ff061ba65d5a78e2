#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <memory>
#include <string_view>

#include "costep/comm/options.h"
#include "costep/comm/reduce_op.h"
#include "costep/comm/shared_block.h"
#include "costep/comm/timings.h"
#include "costep/comm/work.h"
#include "costep/error.h"

namespace c10d {
class ProcessGroup;
class Store;
}  // namespace c10d

namespace costep {

class Group;

namespace detail {
class GroupState;
GroupState& state_of(const Group& group);

/// Gives every rank the text of rank 0.
using ShareText = std::function<std::string(const std::string&)>;

/// Joins ranks that already have another way to talk. `all_hold` says whether
/// its argument is true on every rank.
Group connect_through(int rank, int size, const ShareText& share,
                      const std::function<bool(bool)>& all_hold,
                      const GroupOptions& options);
}  // namespace detail

/// What one rank has done in a group and its subgroups. Those include the
/// channels of wrappers, optimizers and averagers.
struct Counters {
  std::int64_t calls = 0;
  std::int64_t bytes = 0;  ///< of the tensors passed as inputs, or in place
  std::chrono::nanoseconds waited{};  ///< for peers and the network
};

/// One rank's copyable handle to a set of ranks. Any thread may use it.
///
/// All members make the same collective calls in the same order. Tensors may
/// have any strides; two that correspond must agree in dtype and number of
/// elements. Those of one call share a device, and on a GPU the call is ordered
/// on the current stream. Nothing here records gradients: see functional.h.
///
/// A bad argument is a UsageError and changes nothing. A dead, late or
/// disagreeing peer is a CommError, after which every call fails.
class Group {
 public:
  /// The source of a receive that takes any sender.
  static constexpr int kAnySource = -1;

  /// The colour of a rank that stays out of a split.
  static constexpr int kNoColor = -1;

  /// A handle to no group, as a rank gets for a subgroup that it is not in.
  Group() = default;
  explicit Group(std::shared_ptr<detail::GroupState> state)
      : state_(std::move(state)) {}

  /// Joins the job that costep-run, torchrun, Slurm or Open MPI started.
  /// Without a launcher the group has one rank. A thread rank is refused.
  static Group from_env(const GroupOptions& options = {});

  /// Joins the `size` threads or processes that meet at `store`.
  static Group connect(const c10::intrusive_ptr<c10d::Store>& store, int rank,
                       int size, const GroupOptions& options = {});

  /// Communicates through an existing c10d group, and its NCCL if it has one.
  /// Subgroups have NCCL only from `options.gpu_backend`.
  static Group from_c10d(const c10::intrusive_ptr<c10d::ProcessGroup>& group,
                         const GroupOptions& options = {});

  /// Joins the ranks of an MPI communicator, which all call this. MPI only
  /// introduces them to each other. Include costep/mpi.h.
  template <class Communicator>
  static Group from_mpi(Communicator communicator,
                        const GroupOptions& options = {});

  bool is_member() const { return state_ != nullptr; }
  int rank() const;  ///< of this handle, from 0
  int size() const;  ///< the number of ranks

  /// "local", "tiered" or "c10d".
  std::string_view backend() const;

  /// Whether every rank can reach every other's part of a SharedBlock.
  bool shares_memory() const;

  Counters counters() const;  ///< of this rank, since the group was made

  /// Where each rank's time has gone since the last call of this, or since the
  /// group was made. It covers the subgroups. Every rank calls it.
  Timings timings() const;

  std::chrono::milliseconds timeout() const;  ///< as in GroupOptions
  void set_timeout(std::chrono::milliseconds timeout) const;

  // Collectives. Ranks, roots and peers are numbered within this group.

  /// Returns once every rank has called it.
  void barrier() const;

  /// Copies the root's tensor into every other rank's.
  void broadcast(const at::Tensor& tensor, int root) const;

  /// Reduces in place on every rank. A sparse COO tensor takes sum or average.
  void all_reduce(const at::Tensor& tensor, ReduceOp op = {}) const;

  /// Reduces into the root's tensor, and leaves the others as they were.
  void reduce(const at::Tensor& tensor, int root, ReduceOp op = {}) const;

  /// Fills outputs[r] with the input of rank r. Inputs may differ in size.
  void all_gather(at::TensorList outputs, const at::Tensor& input) const;

  /// Fills `output` with the equally large inputs, one after another.
  void all_gather_single(const at::Tensor& output,
                         const at::Tensor& input) const;

  /// As all_gather, on the root alone; other ranks pass no outputs.
  void gather(at::TensorList outputs, const at::Tensor& input, int root) const;

  /// Gives rank r the root's inputs[r]; other ranks pass no inputs.
  void scatter(const at::Tensor& output, at::TensorList inputs, int root) const;

  /// Gives rank r the reduction of every rank's inputs[r].
  void reduce_scatter(const at::Tensor& output, at::TensorList inputs,
                      ReduceOp op = {}) const;

  /// The same, with `input` cut into equal parts.
  void reduce_scatter_single(const at::Tensor& output, const at::Tensor& input,
                             ReduceOp op = {}) const;

  /// Sends inputs[r] to rank r, and receives outputs[r] from it.
  void all_to_all(at::TensorList outputs, at::TensorList inputs) const;

  /// The same, with each tensor cut along its first dimension into the given
  /// numbers of rows, or evenly if none are given.
  void all_to_all_single(const at::Tensor& output, const at::Tensor& input,
                         at::IntArrayRef output_splits = {},
                         at::IntArrayRef input_splits = {}) const;

  /// These do the plain call for each tensor, but communicate once a dtype.
  void broadcast_coalesced(at::TensorList tensors, int root) const;
  void all_reduce_coalesced(at::TensorList tensors, ReduceOp op = {}) const;
  void all_gather_single_coalesced(at::TensorList outputs,
                                   at::TensorList inputs) const;
  void reduce_scatter_single_coalesced(at::TensorList outputs,
                                       at::TensorList inputs,
                                       ReduceOp op = {}) const;

  /// Runs `calls` on the group's own thread, after earlier calls and before
  /// later ones. Capture tensors by value. If it throws, the group fails.
  ///
  ///     Work work = group.async([x](const Group& g) { g.all_reduce(x); }, x);
  ///
  /// `tensors` must include those on a GPU that the calls use. The calls then
  /// run on a side stream, behind the current one, and to wait for the Work
  /// makes the waiter's stream wait. With a GPU back end, which only enqueues,
  /// they run on the calling thread.
  Work async(std::function<void(const Group&)> calls,
             at::TensorList tensors = {}) const;

  // Messages. Those from one sender with one tag arrive in order. They are not
  // ordered with collectives.

  void send(const at::Tensor& tensor, int destination, int tag = 0) const;
  Work isend(const at::Tensor& tensor, int destination, int tag = 0) const;

  /// Returns the sender.
  int recv(const at::Tensor& tensor, int source = kAnySource,
           int tag = 0) const;
  Work irecv(const at::Tensor& tensor, int source = kAnySource,
             int tag = 0) const;

  // Subgroups. Every rank of this group makes these calls.

  /// The ranks of the same `color`, ordered by `key` and then by rank.
  Group split(int color, int key = 0) const;

  /// The given ranks, in the given order.
  Group new_group(at::IntArrayRef ranks) const;

  /// The ranks on this rank's host. Its rank() is the local rank.
  Group split_by_host() const;

  /// The same ranks on a channel of their own.
  Group duplicate() const { return split(0); }

  // The arena. Every rank makes these calls, with the same size.

  /// Host memory that collectives read and write where it lies.
  SharedBlock allocate(std::int64_t bytes) const;

  /// A tensor in a block of its own.
  at::Tensor zeros(at::IntArrayRef sizes,
                   at::ScalarType dtype = at::kFloat) const;

  /// Fails the group on every rank, and wakes those that wait.
  void abort(const std::string& reason) const;

  bool operator==(const Group&) const = default;

 private:
  friend detail::GroupState& detail::state_of(const Group& group);

  detail::GroupState& state() const;
  Work transfer(bool sending, const at::Tensor& tensor, int peer,
                int tag) const;

  std::shared_ptr<detail::GroupState> state_;
};

}  // namespace costep
