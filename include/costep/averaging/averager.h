#pragma once

#include <atomic>
#include <map>

#include "costep/averaging/average.h"
#include "costep/checkpoint/value.h"

namespace costep {

/// Decides after which steps the ranks average their models. For a schedule of
/// your own override is_due(), and for another way to combine them, average().
/// One thread at a time may use it.
class ModelAverager {
 public:
  ModelAverager(const ModelAverager&) = delete;
  ModelAverager& operator=(const ModelAverager&) = delete;
  virtual ~ModelAverager() = default;

  /// Counts a step, and averages if it is due. Every rank calls this once after
  /// each optimizer step, unless a PostLocalSGDOptimizer does.
  void average_parameters(at::TensorList params,
                          const ExtraTensors& extras = {});

  /// Averages over all ranks now, as before an evaluation or an export. It does
  /// not count as a step.
  void synchronize(at::TensorList params, const ExtraTensors& extras = {});

  /// Whether the next average_parameters() will use its arguments.
  [[nodiscard]] virtual bool is_due() const = 0;

  /// The number of steps so far.
  [[nodiscard]] std::int64_t steps() const { return steps_; }
  void set_steps(std::int64_t steps);

  std::int64_t warmup_steps() const { return warmup_steps_; }
  const Group& group() const { return group_; }

  /// A dict with "step". Its tensors are shared until the next step. This and
  /// load_state_dict() need no call by the other ranks.
  virtual checkpoint::Value state_dict() const;

  /// An empty dict starts afresh. A refused one changes nothing.
  virtual void load_state_dict(const checkpoint::Value& saved);

 protected:
  /// Every rank calls this, and must give the same warm-up and the same
  /// description of its `schedule`.
  explicit ModelAverager(Group group, std::int64_t warmup_steps = 0,
                         const std::string& schedule = "its own schedule");

  /// Runs when is_due(). By default it averages over all ranks.
  virtual void average(at::TensorList params, const ExtraTensors& extras);

  /// Waits for whatever average() has left running in the background.
  virtual void wait() const {}

  /// The step in a saved state.
  static std::int64_t step_in(const checkpoint::Value& saved);

  /// "the averaging of step 7", on which the ranks of an averaging must agree.
  std::string occasion() const;

 private:
  Group group_;
  std::int64_t warmup_steps_;
  std::atomic<std::int64_t> steps_ = 0;  // a gradient hook's thread reads it
};

/// Averages after step number `warmup_steps`, counting from 0, and after every
/// `period` steps from then on.
class PeriodicModelAverager : public ModelAverager {
 public:
  PeriodicModelAverager(std::int64_t period, std::int64_t warmup_steps,
                        const Group& group);

  bool is_due() const override;
  std::int64_t period() const { return period_; }

 private:
  std::int64_t period_;
};

/// Averages small groups of consecutive ranks often, and larger ones seldom.
/// From step number `warmup_steps` on, the longest period that divides a step's
/// number says which. With {{2, 4}, {8, 16}}, fours average every other step,
/// and all 16 ranks every eighth.
class HierarchicalModelAverager : public ModelAverager {
 public:
  using SizeByPeriod = std::map<std::int64_t, std::int64_t>;

  /// Each size must divide the next, and the last be that of `group`.
  HierarchicalModelAverager(const SizeByPeriod& sizes,
                            std::int64_t warmup_steps, const Group& group);

  bool is_due() const override { return due_group() != nullptr; }

 private:
  void average(at::TensorList params, const ExtraTensors& extras) override;
  const Group* due_group() const;

  std::map<std::int64_t, Group, std::greater<>> groups_;  // by period
};

namespace detail {

/// Refuses a period below 1.
void check_period(std::int64_t period);

}  // namespace detail
}  // namespace costep
