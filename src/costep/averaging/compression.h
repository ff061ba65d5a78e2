#pragma once

#include <cstdint>

#include "costep/averaging/diloco.h"
#include "costep/averaging/sparse_code.h"

namespace costep::detail {

/// Averages a tensor over a group while sending it rounded.
///
/// Each rank *owns* a slice: it receives that slice from all, takes the mean,
/// and sends it back, so a rank's traffic does not grow with their number. Both
/// trips round. Sparse values would not stay sparse in a mean, so each rank
/// sends its own to all others.
///
/// If several hosts have equally many ranks, each host first takes its own mean
/// exactly, and its ranks share out the sending of that.
class CompressedMean {
 public:
  /// Every rank calls this. The result uses channels of its own.
  CompressedMean(const Group& group, const DiLoCoOptions& options);

  /// The least length, from `elements` up, that run() takes.
  std::int64_t padded(std::int64_t elements) const;

  /// Replaces `values` by nearly their mean, the same on every rank. The mean
  /// of the ranks' `residual` is what is missing from it, less any decay.
  void run(const at::Tensor& values, const at::Tensor& residual) const;

  void abort(const std::string& reason) const;

 private:
  /// These average `part` over `far_`, and put into `error` what is lost.
  void send_rounded(const at::Tensor& part, const at::Tensor& error) const;
  void send_sparse(const at::Tensor& part, const at::Tensor& error) const;

  at::Tensor as_blocks(const at::Tensor& values) const;
  at::Tensor encode(const at::Tensor& blocks) const;
  at::Tensor decode(const at::Tensor& encoded, at::ScalarType dtype) const;
  int near_size() const { return near_.is_member() ? near_.size() : 1; }

  Compression compression_;
  std::int64_t block_;  // the values that are coded together
  SparseCode code_;
  double error_decay_;
  Group near_;  // the ranks of this host, if they take their mean first
  Group far_;   // the ranks to which this one sends rounded values
};

}  // namespace costep::detail
