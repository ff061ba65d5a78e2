#pragma once

#include <memory>
#include <optional>

#include "costep/parallel/ddp/bucket.h"

namespace costep::detail {

using Buckets = std::vector<std::shared_ptr<Bucket>>;

/// How one gradient arrives in a backward pass.
struct Arrival {
  std::int64_t turn = 0;   ///< when it last did, from 1; 0 if never
  std::int64_t count = 0;  ///< above 1 only under reentrant checkpointing
};

/// Makes the ranks agree on what each has seen: on the turns of rank `root`, on
/// the highest counts, and on which gradients are sparse, and their dtypes. A
/// trainable that has no `.grad` on any rank stays as it is.
void agree_on_arrivals(const Group& channel, int root,
                       std::span<Arrival> arrivals,
                       std::span<Trainable> trainables);

struct LayoutOptions {
  std::optional<std::int64_t> cap_bytes;  ///< the user's
  bool lends;             ///< whether each `.grad` lies in its bucket
  bool in_place = false;  ///< whether large gradients stay out of the buckets
  bool stamped = false;   ///< whether the last bucket has room for a Stamp
  bool packed = false;    ///< no gaps between gradients, as hooks expect
  bool streams = false;   ///< whether all buckets travel in one call
};

/// Whether gradients cross a link, so that it pays to send some during
/// backward.
bool uses_link(const Group& channel, std::span<const Trainable> trainables);

/// The size of the buckets in the middle of a pass.
std::int64_t largest_bucket(const Group& channel,
                            std::span<const Trainable> trainables,
                            const LayoutOptions& options);

/// Sorts the trainables into buckets, in one new block. Buckets come in the
/// order in which they fill; gradients that never arrived go last,
/// followed by those that are reduced in place.
Buckets make_buckets(const Group& channel,
                     std::span<const Trainable> trainables,
                     std::span<const Arrival> arrivals,
                     const LayoutOptions& options);

}  // namespace costep::detail
