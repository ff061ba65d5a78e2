#pragma once

#include "costep/optim/applied.h"
#include "costep/parallel/ddp/reducer.h"
#include "costep/parallel/sharding/exchange.h"
#include "costep/parallel/sharding/fuse.h"
#include "costep/parallel/sharding/sharded.h"

namespace costep::detail {

/// A sharded update whose gradients come straight from a reducer's buckets.
class FusedStep final : public Sharded, public Destination {
 public:
  FusedStep(std::shared_ptr<Reducer> reducer, const Fusion& fusion,
            Division division);

  const Reducer& reducer() const { return *reducer_; }
  bool is_between_steps() const { return stage_ == Stage::kIdle; }
  void set_owner(std::size_t owner) { owner_ = owner; }

  const char* description() const override {
    return "fused with DistributedDataParallel";
  }
  StepResult step(OptimizerCore& core, const StepOptions& options) override;
  void forget_gradients(OptimizerCore& core) override;
  bool reduces_gradients() const override { return true; }
  bool leave_backward(OptimizerCore& core) override;
  void settle(OptimizerCore& /*core*/) override { reducer_->settle(); }
  void adopt_state(OptimizerCore& core) override;
  void adopt_shards(OptimizerCore& core,
                    std::vector<ParamState> states) override;

  void adopt(const Buckets& buckets) override;
  void begin_pass(const std::optional<Quorum>& quorum) override;
  bool take(Bucket& bucket) override;
  void reduce(const Bucket& bucket, const Group& channel) override;
  void end_pass() override;
  void shadow_step(const Quorum& quorum) override;
  bool is_unattended() const override { return timing_ == Timing::kUnattended; }

 private:
  /// What the last backward pass has left for step().
  enum class Stage : std::uint8_t { kIdle, kReduced, kUpdated };

  /// Where a shard's gradient is.
  struct Route {
    const Exchange* exchange = nullptr;
    std::size_t member = 0;
  };

  /// What shows whether a weight has been written since.
  struct Seen {
    std::int64_t version;
    const void* address;
    std::size_t sample;
  };

  Source source_of(const Shard& shard) const override;
  bool reads_in_place() const;
  const Exchange& exchange_of(const Bucket& bucket) const;

  void refuse_outsiders(const OptimizerCore& core) const;
  void refuse_edits() const;
  void refuse_other_optimizer() const;

  Update plan(const OptimizerCore& core, std::span<Shard* const> shards,
              const StepOptions& options) const;
  StepResult run_step(OptimizerCore& core, StepOptions options,
                      const Quorum& quorum);

  std::shared_ptr<Reducer> reducer_;
  std::weak_ptr<OptimizerCore> core_;
  Timing timing_;
  std::int64_t period_;
  PassCallbacks callbacks_;
  std::size_t owner_ = 0;
  std::map<std::size_t, Exchange> exchanges_;  // by bucket
  std::vector<Route> routes_;                  // by parameter

  Stage stage_ = Stage::kIdle;
  Quorum quorum_;                     // of the present pass or step
  std::vector<ParamGroup> borrowed_;  // if this rank is absent
  std::int64_t passes_ = 0;           // since the last update
  bool updating_ = false;             // in the present pass
  bool met_ = false;                  // likewise
  std::uint64_t updated_with_ = 0;    // the settings of an update in backward
  std::vector<Seen> seen_;  // by shard, when the last pass was reduced
};

}  // namespace costep::detail
