#include "costep/parallel/attendance.h"

#include "costep/parallel/agreement.h"

namespace costep::detail {
namespace {

constexpr std::array kEventNames{"nothing",
                                 "forward()",
                                 "backward()",
                                 "step()",
                                 "step() without a synchronised backward()",
                                 "a ZeroRedundancyOptimizer's step()"};

}  // namespace

void blame_uneven_inputs(c10::function_ref<void()> communicate) {
  try {
    communicate();
  } catch (const CommError& error) {
    throw CommError(c10::str(
        error.what(),
        " (DistributedDataParallel was averaging gradients; if the ranks have "
        "different numbers of batches, run the loop under its join())"));
  }
}

Roll Attendance::call_roll(const Group& channel, Event event) const {
  if (!enabled) {
    return {event};
  }
  Roll roll{.here = event.kind != Event::kNone};
  if (roll.here && notify) {
    notify();
  }
  const std::vector<std::int64_t> answers = gather_numbers(
      channel,
      static_cast<std::int64_t>(event.owner * kEventNames.size() + event.kind));
  int present = 0;
  for (int rank = 0; rank < channel.size(); ++rank) {
    const auto answer = static_cast<std::size_t>(answers[rank]);
    const Event named{static_cast<Event::Kind>(answer % kEventNames.size()),
                      answer / kEventNames.size()};
    if (named.kind == Event::kNone) {
      continue;
    }
    if (present++ > 0 && named != roll.event) {
      const std::string reason =
          c10::str("the ranks are out of step: rank ", roll.root, " calls ",
                   kEventNames[roll.event.kind], ", but rank ", rank, " calls ",
                   named.kind == roll.event.kind ? "another optimizer's " : "",
                   kEventNames[named.kind]);
      channel.abort(reason);
      throw CommError(reason);
    }
    roll.event = named;
    roll.root = rank;
  }
  roll.full = present == channel.size();
  if (!divide_by_initial_world_size && present > 0) {
    roll.weight = static_cast<double>(channel.size()) / present;
  }
  return roll;
}

}  // namespace costep::detail
