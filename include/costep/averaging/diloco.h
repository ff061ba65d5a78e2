#pragma once

#include "costep/averaging/averager.h"
#include "costep/rules/sgd.h"

namespace costep {

namespace detail {
class CompressedMean;
}

/// How changes in weights travel.
enum class Compression : std::uint8_t {
  kNone,
  kBFloat16,
  kInt8,    ///< with a float32 scale for each 256 values
  kSparse,  ///< the largest few of each 4096 values, in 2 bits each: SparseLoCo
};

/// The options of a DiLoCoAverager.
struct DiLoCoOptions {
  /// Its gradient is the ranks' mean of (global weights - local weights). The
  /// default is default_outer_rule(compression).
  std::optional<AnyRule> outer;

  /// Cuts the parameters into this many runs of about equal size, which take
  /// their turns at even intervals through the period.
  std::int64_t fragments = 1;

  /// The steps for which an exchange runs beside training; below the period.
  std::int64_t delay = 0;

  /// After a delay, the share of a rank's own weights in its new ones.
  double keep_local = 0.5;

  /// What it loses is added to the next exchange.
  Compression compression = Compression::kNone;

  /// With kSparse, the share of the values that an exchange sends.
  double density = 1.0 / 32;

  /// With kSparse, the share of what was not sent that is kept for the next
  /// exchange.
  double error_decay = 0.95;
};

/// SGD at rate 0.7 with Nesterov momentum 0.9. For kSparse it is plain SGD at
/// rate 2: the values that wait to be sent act as a momentum, and some decay.
SGD default_outer_rule(Compression compression);

/// Keeps global weights, and moves them with an outer optimizer by the ranks'
/// mean change over each period: DiLoCo, or SlowMo with classical momentum.
///
/// The schedule is PeriodicModelAverager's. A parameter's first averaging is a
/// plain one, which sets its global weights. synchronize() is plain too: it
/// leaves the mean change, and so the next outer step, as it was.
class DiLoCoAverager : public ModelAverager {
 public:
  /// Every rank calls this, with the same arguments.
  DiLoCoAverager(std::int64_t period, std::int64_t warmup_steps,
                 const Group& group, const DiLoCoOptions& options = {});

  /// Gives up an exchange that does not end soon; synchronize() waits for it.
  ~DiLoCoAverager() override;

  bool is_due() const final;
  std::int64_t period() const { return period_; }

  /// Forgets the global weights, the outer rule's state and any pending change,
  /// but keeps the step. Every rank calls this after it sets weights itself,
  /// since the outer rule would take the jump for progress and carry it on.
  void reset();

  /// Waits for exchanges under way, and includes their results. Only the
  /// residuals of compression differ between ranks.
  checkpoint::Value state_dict() const override;
  void load_state_dict(const checkpoint::Value& saved) override;

 private:
  struct Track;

  /// The changes of several parameters, one after another, and their residuals.
  struct Packet {
    at::Tensor change, residual;
  };

  void average(at::TensorList params, const ExtraTensors& extras) override;
  void wait() const override;

  std::optional<std::int64_t> starting_fragment() const;
  Track restored(const checkpoint::Value& saved, std::size_t index) const;
  void fit_tracks(at::TensorList params);
  void average_plainly(at::TensorList params, const ExtraTensors& extras);
  void exchange_now(at::TensorList params);
  void exchange_in_background(at::TensorList params);
  Packet pack(at::TensorList params, const std::vector<std::size_t>& batch);
  void apply_change(std::size_t index, const at::Tensor& param,
                    double keep_local);

  std::int64_t period_;
  DiLoCoOptions options_;
  ParamGroup outer_;
  Group channel_;  // of its own if exchanges run in the background
  std::shared_ptr<const detail::CompressedMean> compressed_;
  std::vector<Track> tracks_;  // by the parameters' positions
};

}  // namespace costep
