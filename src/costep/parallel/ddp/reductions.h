#pragma once

// The destinations of gradients that are not sharded.

#include "costep/parallel/comm_hook.h"
#include "costep/parallel/ddp/destination.h"

namespace costep::detail {

/// The dtype in which gradients travel, if not their own.
using Compression = std::optional<at::ScalarType>;

/// The dtype in which a `dtype` travels. Only wider real numbers are narrowed.
inline at::ScalarType wire_dtype(at::ScalarType dtype,
                                 Compression compression) {
  return dtype == at::kFloat || dtype == at::kDouble
             ? compression.value_or(dtype)
             : dtype;
}

/// The compression that `hook` is, if it is one of the built-in hooks.
Compression compression_of(const CommHook& hook);

/// A hook that starts on the thread that runs backward, and returns the
/// function that waits for its result to be in the buffer.
using AsyncCommHook = std::function<std::function<void()>(const GradBucket&)>;

/// Leaves the average over the ranks in each `.grad`.
std::shared_ptr<Destination> make_averager(Compression compression);

/// The same between hosts, for all of a pass's buckets, in an AverageStream.
std::shared_ptr<Destination> make_streamer(Group channel,
                                           Compression compression);

/// Leaves what a hook makes of the gradients; one of the two is given. Only
/// with `finds_unused` do ranks tell each other which gradients they have, and
/// otherwise every parameter gets one.
std::shared_ptr<Destination> make_hooked(CommHook hook, AsyncCommHook async,
                                         bool finds_unused);

}  // namespace costep::detail
