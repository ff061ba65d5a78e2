#include "costep/parallel/join/quorum.h"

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

Quorum JoinState::form_quorum(const Group& channel, Event event) const {
  if (!enabled) {
    return {event};
  }
  Quorum quorum{.here = event.kind != Event::kNone};
  if (quorum.here && notify) {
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
    if (present++ > 0 && named != quorum.event) {
      const std::string reason = c10::str(
          "the ranks are out of step: rank ", quorum.root, " calls ",
          kEventNames[quorum.event.kind], ", but rank ", rank, " calls ",
          named.kind == quorum.event.kind ? "another optimizer's " : "",
          kEventNames[named.kind]);
      channel.abort(reason);
      throw CommError(reason);
    }
    quorum.event = named;
    quorum.root = rank;
  }
  quorum.full = present == channel.size();
  if (!divide_by_initial_world_size && present > 0) {
    quorum.weight = static_cast<double>(channel.size()) / present;
  }
  return quorum;
}

}  // namespace costep::detail
