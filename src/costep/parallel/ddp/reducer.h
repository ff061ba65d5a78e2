#pragma once

#include <map>
#include <mutex>
#include <unordered_map>

#include "costep/optim/backward_watch.h"
#include "costep/parallel/ddp/buffers.h"
#include "costep/parallel/ddp/reductions.h"
#include "costep/parallel/ddp/replica_check.h"

namespace costep::detail {

/// Collects gradients into buckets during backward, and hands each full bucket
/// to its Destination, by default one that averages it.
///
/// The first synchronised pass only watches, and reduces everything at its end.
/// It shows in what order and how often gradients arrive, and which are sparse,
/// and the buckets are laid out by that. They are launched in one fixed order
/// on a channel of their own, so neither a later order of arrival nor the
/// user's collectives can make ranks disagree.
///
/// A pass is *synchronised* if it reduces its gradients; under no_sync() it is
/// *local*. A *flush* is a synchronised pass without a backward(), which
/// reduces what is in `.grad`. If backward() throws after some buckets have
/// left, the reducer is *stranded* until settle() sends the rest.
///
/// reducer.cpp lays the buckets out, reducer_pass.cpp runs a pass, and
/// reducer_steps.cpp follows the optimizers' steps.
class Reducer final : public BackwardListener,
                      public std::enable_shared_from_this<Reducer> {
 public:
  struct Model {
    std::vector<Trainable> trainables;
    std::vector<Trainable> frozen;

    /// The buffers as they are now.
    std::function<TensorsByName()> buffers;

    bool checks_replicas = true;

    // These two are only compared.
    const void* module = nullptr;
    Group group;

    std::function<void()> translate_error;  ///< see BackwardListener

    /// If set, counts the rank's calls to NCCL outside the reducer's channel.
    std::function<std::int64_t()> other_launches;
  };

  Reducer(Group channel, Model model, const LayoutOptions& options);
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;
  ~Reducer() override;

  /// Starts to follow backward passes.
  void watch();

  /// Between passes, takes on the module's present parameters if they have
  /// changed, or any has been unfrozen. That begins a new generation.
  void follow_module(const std::vector<Trainable>& params);
  bool has_unfrozen() const;
  bool is_frozen() const;  ///< whether all parameters are
  std::int64_t generation() const { return generation_; }

  /// Whether the ranks' weights must be alike.
  bool checks_replicas() const { return model_.checks_replicas && !has_hook(); }

  /// Stops for good, because another reducer takes the parameters over.
  void retire() { watch_.reset(); }
  bool is_retired() const { return !watch_; }

  const Group& channel() const { return channel_; }
  const Model& model() const { return model_; }
  Joiner& joiner() { return joiner_; }

  /// The entry of a parameter whose gradient this reduces, or null.
  const Trainable* find(const at::Tensor& param) const;

  /// Numbers the last pass if it left the same average in `.grad` on all ranks,
  /// and is otherwise 0.
  std::int64_t last_average() const { return averaged_ ? passes_ : 0; }

  /// Whether each synchronised pass ends by copying one rank's buffers.
  void set_broadcast_buffers(bool on) { broadcasts_buffers_ = on; }

  /// Copies the buffers of rank `root`, if passes do.
  void broadcast_buffers(int root);

  /// The mean of `loss` over the ranks that the last pass averaged over, for an
  /// optimizer that decides by it how many passes follow.
  double mean_loss(double loss);

  /// A compiled graph yields all its gradients at once. This is how many bytes
  /// of them one should have for the reduction to overlap, or 0 for any number.
  std::int64_t graph_bytes() const;

  // How gradients are reduced. One of these two may be called, once.

  void compress(Compression compression);
  void set_hook(std::shared_ptr<Destination> hooked);

  Compression compression() const { return compression_; }
  bool has_hook() const { return layout_.packed; }

  void require_no_hook() const;

  /// Whether a trainable goes to a destination of its own.
  bool is_assigned(const Trainable& trainable) const {
    return trainable.owner != 0 && !destinations_[trainable.owner].expired();
  }

  /// Whether any destination updates weights without a call of step().
  bool has_unattended() const;

  /// Sends the gradients of `params` to `destination` while that lives, or
  /// until it is released. Returns its number as their owner.
  std::size_t assign(at::TensorList params,
                     const std::shared_ptr<Destination>& destination);
  void release(std::size_t owner) { destinations_[owner].reset(); }

  /// Passes are synchronised while the sum of all `change` is zero.
  void suspend(int change) { suspended_ += change; }
  bool is_suspended() const { return suspended_ != 0; }

  /// A forward pass with gradients begins. Whether synchronisation is suspended
  /// now decides for the backward pass that follows.
  void note_forward();

  /// Call between passes. If the last one failed halfway through its buckets,
  /// this completes it. Unless it has failed on all ranks, they are out of
  /// step, and this fails the channel and throws.
  void settle();
  bool is_stranded() const { return communicating_; }

  /// Forgets the steps since the last pass, in which the ranks may differ.
  void restart_counting();

  /// Refuses if the reducer has been retired.
  void check_in_use() const;

  /// Outside a pass, reduces the gradients as they are. All ranks call this.
  void flush();

  void drop_gradients() const;

  Reducer* reducer() override { return this; }
  void before_gradient() override;
  void begin_pass() override;
  void gradient_ready(std::size_t index, bool again) override;
  void end_pass() override;
  void before_step() override;
  void after_step(const void* optimizer) override;
  bool has_unused_gradients() const override;
  std::int64_t replica_set(const at::Tensor& param) const override;
  void translate_error() const override { model_.translate_error(); }
  bool serves_passes_apart() const override;
  void end_pass_apart(Swap swap) override;

 private:
  static constexpr const char* kStranded =
      "a backward pass failed after some of its gradients had been sent, so "
      "the ranks of DistributedDataParallel are out of step";

  /// Of a pass and of a flush, as events of the joiner.
  static constexpr std::array kPassNames{
      "backward()", "step() without a synchronised backward()"};

  struct Place {
    std::size_t bucket;
    std::size_t member;
  };

  struct Progress {
    std::size_t missing;
    bool in_flight = false;
  };

  /// Sums, which change with any write.
  struct Versions {
    std::int64_t weights = 0;
    std::int64_t gradients = 0;
  };

  void require_plain_averaging() const;
  void index_model();
  void complete_failed_pass();
  [[noreturn]] void fail(const std::string& reason);
  bool has_gradients() const;
  bool defers_pass() const;
  void count_pass();
  void refuse_unfrozen() const;
  Versions versions() const;
  Stamp stamp(const TensorsByName& buffers) const;
  Agreement agreement(StampField field) const;
  void open_pass(bool synchronised, bool is_flush = false);
  void lay_out();
  void start_filling();
  bool shares_nccl();
  void launch_ready();
  void finish_pass();
  void reduce_remaining(bool wanted);
  std::shared_ptr<Destination> destination_of(const Bucket& bucket) const;
  void for_each_destination(c10::function_ref<void(Destination&)> visit) const;

  Group channel_;
  Model model_;
  LayoutOptions layout_;
  Joiner joiner_;
  std::unordered_map<const void*, std::size_t> positions_;  // of the trainables
  Compression compression_;
  std::shared_ptr<Destination> unowned_;
  std::vector<std::weak_ptr<Destination>> destinations_;  // by owner
  std::optional<BackwardWatch> watch_;
  std::mutex apart_;

  std::vector<Arrival> expected_;  // by trainable
  bool learning_ = true;           // until a pass has filled `expected_`
  Buckets buckets_;                // empty while they need laying out
  std::vector<Place> places_;      // by trainable

  bool broadcasts_buffers_ = true;
  int suspended_ = 0;
  std::optional<bool> last_forward_syncs_;  // since the last pass
  bool any_forward_syncs_ = false;          // likewise

  std::int64_t generation_ = 0;
  const std::int64_t replica_set_;
  bool had_buffers_ = false;
  ReplicaCheck check_;

  // What has happened between passes; see reducer_steps.cpp.
  std::map<const void*, std::uint32_t> steps_;  // by optimizer
  std::int64_t steps_without_pass_ = 0;
  std::uint64_t mark_ = 0;  // the graph_mark() of the last step
  bool in_step_ = false;
  int accumulated_ = 0;  // the passes in `.grad` that no step has used
  int accumulates_ = 0;  // those that the last step used
  Versions when_deferred_;
  int bare_updates_ = 0;
  bool local_ = false;        // the last pass ran under no_sync()
  bool deferred_ = false;     // the last pass has left its averaging to a step
  bool has_forward_ = false;  // the last pass went through the wrapper
  bool any_had_forward_ = false;
  bool trains_bare_ = false;

  // The present pass.
  Pass pass_;
  std::int64_t passes_ = 0;
  bool averaged_ = false;
  bool has_gradient_ = false;
  bool onto_gradients_ = false;  // it has found some in `.grad`
  std::vector<Arrival> seen_;
  std::int64_t turn_ = 0;
  std::vector<bool> collected_;     // by trainable
  std::vector<Progress> progress_;  // by bucket
  std::size_t launched_ = 0;
  bool communicating_ = false;
  bool finishing_ = false;
  std::int64_t launches_before_ = 0;
  bool shares_nccl_ = false;  // in this pass or an earlier one
  std::vector<Work> works_;
};

/// The reducer of the first of `params` that a wrapper trains, if any.
std::shared_ptr<Reducer> wrapper_of(at::TensorList params);

}  // namespace costep::detail
