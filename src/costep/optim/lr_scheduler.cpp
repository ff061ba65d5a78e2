#include "costep/optim/lr_scheduler.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "costep/error.h"
#include "costep/optim/core.h"

namespace costep {
namespace {

void check_length(const char* schedule, std::int64_t steps) {
  if (steps < 1) {
    detail::refuse(schedule,
                   " needs a length of at least 1 step, but was given ", steps);
  }
}

double fraction(std::int64_t done, std::int64_t steps) {
  return static_cast<double>(std::min(done, steps)) /
         static_cast<double>(steps);
}

/// Reads and sets the rates of an optimizer, without keeping it alive.
class Rates {
 public:
  explicit Rates(const Optimizer& optimizer) : core_(optimizer.core()) {}

  std::vector<double> operator()() const {
    const auto core = alive();
    const std::scoped_lock lock(core->mutex);
    std::vector<double> lrs;
    lrs.reserve(core->groups.size());
    for (const ParamGroup& group : core->groups) {
      lrs.push_back(group.rule.lr());
    }
    return lrs;
  }

  void operator()(std::size_t group, double lr) const {
    const auto core = alive();
    const std::scoped_lock lock(core->mutex);
    core->groups[group].set_options({{"lr", lr}});
  }

 private:
  std::shared_ptr<detail::OptimizerCore> alive() const {
    auto core = core_.lock();
    if (!core) {
      detail::refuse("the optimizer of this LrScheduler has been destroyed");
    }
    return core;
  }

  std::weak_ptr<detail::OptimizerCore> core_;
};

}  // namespace

namespace schedules {

Schedule step_decay(std::int64_t period, double gamma) {
  check_length("step_decay", period);
  return [=](std::int64_t done) {
    const std::int64_t periods = done / period;
    return std::pow(gamma, periods);
  };
}

Schedule linear(double start, double end, std::int64_t steps) {
  check_length("linear", steps);
  return [=](std::int64_t done) {
    return std::lerp(start, end, fraction(done, steps));
  };
}

Schedule cosine(std::int64_t steps, double end) {
  check_length("cosine", steps);
  return [=](std::int64_t done) {
    return std::lerp(
        end, 1.0, (1 + std::cos(std::numbers::pi * fraction(done, steps))) / 2);
  };
}

Schedule warm_up(std::int64_t steps, Schedule after) {
  check_length("warm_up", steps);
  return [steps, after = std::move(after)](std::int64_t done) {
    return done < steps ? fraction(done + 1, steps) : after(done - steps);
  };
}

}  // namespace schedules

LrScheduler::LrScheduler(Optimizer& optimizer, Schedule schedule)
    : LrScheduler(Rates(optimizer), Rates(optimizer), std::move(schedule)) {}

LrScheduler::LrScheduler(std::function<std::vector<double>()> lrs, SetLr set_lr,
                         Schedule schedule)
    : lrs_(std::move(lrs)),
      set_lr_(std::move(set_lr)),
      schedule_(std::move(schedule)) {
  set_steps(0);
}

void LrScheduler::set_steps(std::int64_t steps) {
  if (steps < 0) {
    detail::refuse("a schedule has no step ", steps);
  }
  const double factor = schedule_(steps);
  if (factor < 0 || !std::isfinite(factor)) {
    detail::refuse("the schedule's factor at step ", steps, " is ", factor,
                   ", but must be finite and not negative");
  }
  const std::vector<double> lrs = lrs_();
  for (std::size_t g = 0; g < lrs.size(); ++g) {
    if (g == initial_lrs_.size()) {
      initial_lrs_.push_back(lrs[g]);
    }
    set_lr_(g, initial_lrs_[g] * factor);
  }
  steps_ = steps;
}

void LrScheduler::resume(std::int64_t steps, std::vector<double> initial_lrs) {
  const std::size_t groups = lrs_().size();
  if (initial_lrs.size() > groups ||
      !std::ranges::all_of(initial_lrs, [](double lr) { return lr >= 0; })) {
    detail::refuse("a schedule over ", groups, " groups cannot start from the ",
                   "rates ", c10::ArrayRef<double>(initial_lrs));
  }
  LrScheduler resumed = *this;
  resumed.initial_lrs_ = std::move(initial_lrs);
  resumed.set_steps(steps);
  *this = std::move(resumed);
}

}  // namespace costep
