// LibTorch's schedulers. Each derives the next rates from the optimizer's,
// which that saves, so their own state is a few counters. LibTorch keeps those
// private; if it renames one, this file fails to compile.

#include <torch/optim/schedulers/lr_scheduler.h>
#include <torch/optim/schedulers/reduce_on_plateau_scheduler.h>

#include "costep/checkpoint/entry.h"

namespace costep::checkpoint::detail {
namespace {

using Stepped = torch::optim::LRScheduler;
using Plateau = torch::optim::ReduceLROnPlateauScheduler;

/// The name of one private member, for which member() gives a pointer.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wnon-template-friend"
#endif
template <class Pointer, int kNumber>
struct Private {
  friend Pointer member(Private);
};

/// An explicit instantiation may name a private member.
template <class Name, auto kPointer>
struct Opening {
  friend decltype(kPointer) member(Name /*name*/) { return kPointer; }
};

using StepCount = Private<unsigned Stepped::*, 0>;
using Best = Private<float Plateau::*, 0>;
using LastEpoch = Private<int Plateau::*, 0>;
using BadEpochs = Private<int Plateau::*, 1>;
using Cooldown = Private<int Plateau::*, 2>;
template struct Opening<StepCount, &Stepped::step_count_>;
template struct Opening<Best, &Plateau::best>;
template struct Opening<LastEpoch, &Plateau::last_epoch>;
template struct Opening<BadEpochs, &Plateau::num_bad_epochs>;
template struct Opening<Cooldown, &Plateau::cooldown_counter>;

}  // namespace

// The keys are those of torch.optim's schedulers.

PartPtr scheduler_part(Stepped& scheduler) {
  return dict_part({{"last_epoch", scheduler.*member(StepCount())}});
}

PartPtr scheduler_part(Plateau& scheduler) {
  return dict_part({{"best", scheduler.*member(Best())},
                    {"last_epoch", scheduler.*member(LastEpoch())},
                    {"num_bad_epochs", scheduler.*member(BadEpochs())},
                    {"cooldown_counter", scheduler.*member(Cooldown())}});
}

}  // namespace costep::checkpoint::detail
