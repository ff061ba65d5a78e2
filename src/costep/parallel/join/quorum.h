#pragma once

// Uneven inputs. While ranks may run out, each piece of communication is an
// event, and starts by forming a quorum. Ranks that have inputs are present and
// name the event. The others are absent: they learn what it is, and shadow it.

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

#include "costep/comm/group.h"

namespace costep::detail {

struct OptimizerCore;

struct Event {
  enum Kind : std::uint8_t {
    kNone,          ///< the answer of an absent rank
    kForward,       ///< only where running out is an error
    kPass,          ///< a synchronised backward pass
    kStep,          ///< a fused step after such a pass
    kFlushingStep,  ///< a fused step on gradients that no pass has reduced
    kZeroStep,      ///< a step of a ZeroRedundancyOptimizer
  };

  Kind kind = kNone;
  std::size_t owner = 0;  ///< of a step

  bool operator==(const Event&) const = default;
};

/// The ranks that take part in an event.
struct Quorum {
  Event event;
  int root = 0;         ///< a present rank, whose settings and buffers count
  bool here = true;     ///< whether this rank is present
  bool full = true;     ///< whether all are
  double weight = 1.0;  ///< multiplies the average over all ranks
};

/// Runs communication that follows a backward pass. If it fails, the error says
/// how to train on uneven inputs, which is the usual cause.
void blame_uneven_inputs(c10::function_ref<void()> communicate);

struct JoinState {
  bool enabled = false;
  bool divide_by_initial_world_size = true;

  /// Called before this rank names an event.
  std::function<void()> notify;

  /// The owners of kZeroStep. Without this list those steps are no events,
  /// since PyTorch's Join has a turn for each optimizer.
  std::optional<std::vector<OptimizerCore*>> optimizers;

  /// Every rank calls this. Unless enabled it sends nothing.
  Quorum form_quorum(const Group& channel, Event event) const;
};

}  // namespace costep::detail
