#include "costep/averaging/compression.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/view_as_real.h>

#include <algorithm>
#include <limits>

#include "costep/comm/bootstrap/leaders.h"

namespace costep::detail {
namespace {

/// The values that share a scale. An outlier costs only these their precision.
constexpr std::int64_t kScaleBlock = 256;
constexpr std::int64_t kScaleBytes = sizeof(float);

at::Tensor own_slice(const at::Tensor& blocks, const Group& group) {
  const std::int64_t each = blocks.size(0) / group.size();
  return blocks.narrow(0, group.rank() * each, each);
}

}  // namespace

CompressedMean::CompressedMean(const Group& group, const DiLoCoOptions& options)
    : compression_(options.compression),
      block_(compression_ == Compression::kSparse ? SparseCode::kChunk
                                                  : kScaleBlock),
      code_(options.density),
      error_decay_(options.error_decay) {
  const std::vector<int> leaders = host_leaders(group);
  const int leader = leaders[group.rank()];
  const auto neighbours = std::ranges::count(leaders, leader);
  const bool even = std::ranges::all_of(leaders, [&](int other) {
    return std::ranges::count(leaders, other) == neighbours;
  });
  if (even && neighbours > 1 && neighbours < group.size()) {
    near_ = group.split(leader);
    far_ = group.split(near_.rank());
  } else {
    far_ = group.duplicate();
  }
}

std::int64_t CompressedMean::padded(std::int64_t elements) const {
  const std::int64_t unit =
      block_ * near_size() *
      (compression_ == Compression::kSparse ? 1 : far_.size());
  return std::max<std::int64_t>((elements + unit - 1) / unit, 1) * unit;
}

at::Tensor CompressedMean::as_blocks(const at::Tensor& values) const {
  return (values.is_complex() ? at::view_as_real(values) : values)
      .view({-1, block_});
}

at::Tensor CompressedMean::encode(const at::Tensor& blocks) const {
  if (compression_ == Compression::kBFloat16) {
    return blocks.to(at::kBFloat16);
  }
  const at::Tensor scales = blocks.abs()
                                .amax(1, /*keepdim=*/true)
                                .div_(127)
                                .to(at::kFloat)
                                .clamp_min_(std::numeric_limits<float>::min());
  return at::cat(
      {blocks.div(scales).round_().to(at::kChar), scales.view(at::kChar)}, 1);
}

at::Tensor CompressedMean::decode(const at::Tensor& encoded,
                                  at::ScalarType dtype) const {
  if (compression_ == Compression::kBFloat16) {
    return encoded.to(dtype);
  }
  return encoded.narrow(1, 0, kScaleBlock)
      .to(dtype)
      .mul_(encoded.narrow(1, kScaleBlock, kScaleBytes).view(at::kFloat));
}

void CompressedMean::send_rounded(const at::Tensor& part,
                                  const at::Tensor& error) const {
  const at::ScalarType dtype = part.scalar_type();
  // An error in a mean of n ranks is kept n-fold, as only one of them keeps it.
  const at::Tensor sent = encode(part);
  error.copy_(part).sub_(decode(sent, dtype));
  const at::Tensor received = at::empty_like(sent);
  far_.all_to_all_single(received, sent);
  const at::Tensor mean =
      decode(received, dtype).view({far_.size(), -1, kScaleBlock}).mean(0);
  const at::Tensor returned = encode(mean);
  own_slice(error, far_).add_(mean.sub_(decode(returned, dtype)), far_.size());
  far_.all_gather_single(received, returned);
  part.copy_(decode(received, dtype));
}

void CompressedMean::send_sparse(const at::Tensor& part,
                                 const at::Tensor& error) const {
  const at::Tensor sent = code_.encode(part);
  code_.add_to(error.copy_(part), sent, -1);
  error.mul_(error_decay_);
  const at::Tensor all =
      sent.new_empty({far_.size(), sent.size(0), sent.size(1)});
  far_.all_gather_single(all, sent);
  part.zero_();
  for (int rank = 0; rank < far_.size(); ++rank) {
    code_.add_to(part, all[rank], 1.0 / far_.size());
  }
}

void CompressedMean::run(const at::Tensor& values,
                         const at::Tensor& residual) const {
  const at::Tensor whole = as_blocks(values);
  at::Tensor part = whole;
  at::Tensor error = as_blocks(residual.zero_());
  if (near_.is_member()) {
    part = own_slice(whole, near_);
    error = own_slice(error, near_);
    near_.reduce_scatter_single(part, whole, ReduceOp::kAvg);
  }
  compression_ == Compression::kSparse ? send_sparse(part, error)
                                       : send_rounded(part, error);
  if (near_.is_member()) {
    error.mul_(near_.size());
    near_.all_gather_single(whole, part);
  }
}

void CompressedMean::abort(const std::string& reason) const {
  far_.abort(reason);
  if (near_.is_member()) {
    near_.abort(reason);
  }
}

}  // namespace costep::detail
