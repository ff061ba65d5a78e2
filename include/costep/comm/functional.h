#pragma once

// Collectives that return new tensors and carry gradients, to any order.
//
// A backward pass communicates, so every rank must run it through the results
// of the same calls, even if its own part is empty. Unless said otherwise the
// gradient is that of the sum of all ranks' losses. Ranks are numbered within
// the group.

#include <optional>
#include <vector>

#include "costep/comm/group.h"

namespace costep::functional {

/// What the ranks' backward passes start from.
enum class Loss : std::uint8_t {
  kPerRank,     ///< a loss each, as in data parallelism: backward sums
  kReplicated,  ///< copies of one loss, as in tensor parallelism: it does not
};

/// The reduction of every rank's `x`.
at::Tensor all_reduce(const at::Tensor& x, ReduceOp op, const Group& group,
                      Loss loss = Loss::kPerRank);

/// Every rank's `x`, of any shapes.
std::vector<at::Tensor> all_gather(const at::Tensor& x, const Group& group);

/// Every rank's `x`, all of one shape, joined along `dim`.
at::Tensor all_gather_single(const at::Tensor& x, std::int64_t dim,
                             const Group& group);

/// On rank r, the reduction of every rank's xs[r].
at::Tensor reduce_scatter(at::TensorList xs, ReduceOp op, const Group& group);

/// The same, with `x` cut evenly along `dim`.
at::Tensor reduce_scatter_single(const at::Tensor& x, ReduceOp op,
                                 std::int64_t dim, const Group& group);

/// Sends xs[r], of any shape, to rank r, and returns what each rank sent.
std::vector<at::Tensor> all_to_all(at::TensorList xs, const Group& group);

/// Sends input_splits[r] rows of `x` to rank r, or even shares if there are no
/// splits, and returns the rows received. `output_splits`, if given, is
/// checked.
at::Tensor all_to_all_single(const at::Tensor& x, at::IntArrayRef output_splits,
                             at::IntArrayRef input_splits, const Group& group);

/// The root's `x`. Other ranks pass a tensor of the same shape and dtype.
at::Tensor broadcast(const at::Tensor& x, int root, const Group& group);

/// The reduction on the root, and zeros to run backward from elsewhere.
at::Tensor reduce(const at::Tensor& x, int root, ReduceOp op,
                  const Group& group);

/// Every rank's `x` on the root, and zeros to run backward from elsewhere.
std::vector<at::Tensor> gather(const at::Tensor& x, int root,
                               const Group& group);

/// On rank r, the root's xs[r]. Other ranks' `xs` may be empty, or else get
/// gradients of zero.
at::Tensor scatter(at::TensorList xs, int root, const Group& group);

/// The tensors and options of a batch normalisation. Any may be undefined.
struct BatchNormState {
  at::Tensor weight;
  at::Tensor bias;
  at::Tensor running_mean;
  at::Tensor running_var;
  at::Tensor num_batches_tracked;
  std::optional<double> momentum = 0.1;  ///< none for a cumulative average
  double eps = 1e-5;
};

/// Normalises each channel, which is dimension 1, by the mean and variance over
/// all ranks' `x`, and updates the running statistics. The ranks' batches may
/// differ in size, and be empty.
at::Tensor sync_batch_norm(const at::Tensor& x, const BatchNormState& state,
                           const Group& group);

}  // namespace costep::functional
