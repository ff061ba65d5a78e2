#pragma once

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

#include "costep/optim/optimizer.h"

namespace costep {

/// The factor on the initial learning rate after a number of steps.
using Schedule = std::function<double(std::int64_t steps)>;

namespace schedules {

/// Multiplies by `gamma` every `period` steps.
Schedule step_decay(std::int64_t period, double gamma);

/// A straight line from `start` to `end`, which it reaches after `steps`.
Schedule linear(double start, double end, std::int64_t steps);

/// Half a cosine wave from 1 down to `end`, which it reaches after `steps`.
Schedule cosine(std::int64_t steps, double end = 0);

/// Rises evenly to 1 over the first `steps` steps, and then starts `after`.
Schedule warm_up(std::int64_t steps, Schedule after);

}  // namespace schedules

/// Sets each group's rate to its initial rate times a schedule's factor.
///
///     LrScheduler scheduler(optimizer, schedules::cosine(1000));
///     optimizer.step();
///     scheduler.step();
class LrScheduler {
 public:
  /// Sets the rate of one group.
  using SetLr = std::function<void(std::size_t group, double lr)>;

  /// Takes the present rates as the initial ones, so construct it before any
  /// state is loaded. It follows the optimizer through a move.
  LrScheduler(Optimizer& optimizer, Schedule schedule);

  /// The same for a LibTorch optimizer, which must outlive it and not move.
  template <class Stock>
    requires requires(Stock& stock) {
      stock.param_groups()[0].options().set_lr(1.0);
    }
  LrScheduler(Stock& optimizer, Schedule schedule)
      : LrScheduler(
            [&optimizer] {
              std::vector<double> lrs;
              for (const auto& group : optimizer.param_groups()) {
                lrs.push_back(group.options().get_lr());
              }
              return lrs;
            },
            [&optimizer](std::size_t group, double lr) {
              optimizer.param_groups()[group].options().set_lr(lr);
            },
            std::move(schedule)) {}

  /// The same for anything else, such as a DistributedOptimizer: `lrs` returns
  /// the rate of each group.
  LrScheduler(std::function<std::vector<double>()> lrs, SetLr set_lr,
              Schedule schedule);

  /// Sets the rates of the next step.
  void step() { set_steps(steps_ + 1); }

  /// The number of steps so far.
  std::int64_t steps() const { return steps_; }

  /// Moves to any point of the schedule, as when training resumes.
  void set_steps(std::int64_t steps);

  /// The rates that the factor multiplies, by group.
  const std::vector<double>& initial_lrs() const { return initial_lrs_; }

  /// As set_steps(), with other initial rates.
  void resume(std::int64_t steps, std::vector<double> initial_lrs);

 private:
  std::function<std::vector<double>()> lrs_;
  SetLr set_lr_;
  Schedule schedule_;
  std::vector<double> initial_lrs_;
  std::int64_t steps_ = 0;
};

}  // namespace costep
