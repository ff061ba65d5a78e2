#pragma once

#include <mutex>
#include <unordered_map>

#include "costep/optim/backward_watch.h"
#include "costep/parallel/ddp/reductions.h"

namespace costep::detail {

/// Collects gradients into buckets during backward, and hands each full bucket
/// to its Destination, by default one that averages it.
///
/// The first synchronised pass only watches, and reduces everything at its end.
/// It shows in what order and how often gradients arrive, and which are sparse,
/// and the buckets are laid out by that. They are launched in one fixed order
/// on a channel of their own, so neither a later order of arrival nor the
/// user's collectives can make ranks disagree.
class Reducer final : public BackwardListener,
                      public std::enable_shared_from_this<Reducer> {
 public:
  struct Model {
    std::vector<Trainable> trainables;
    std::vector<Trainable> frozen;  ///< must not come to require gradients

    /// The buffers as they are now.
    std::function<std::vector<at::Tensor>()> buffers;

    // These two are only compared.
    const void* module = nullptr;
    Group group;

    std::function<void()> translate_error;  ///< see BackwardListener
  };

  Reducer(Group channel, Model model, const LayoutOptions& options);
  Reducer(const Reducer&) = delete;
  Reducer& operator=(const Reducer&) = delete;
  ~Reducer() override;

  /// Starts to follow backward passes.
  void watch();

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
  void broadcast_buffers(int root) const;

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

  /// A forward pass with gradients begins. Whether synchronisation is suspended
  /// now decides for the backward pass that follows.
  void note_forward();

  /// Call between passes. If the last one failed halfway through its buckets,
  /// the ranks are out of step, and this fails the channel and throws.
  void settle();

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
  void translate_error() const override { model_.translate_error(); }
  bool serves_passes_apart() const override;
  void end_pass_apart(Swap swap) override;

 private:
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

  void require_plain_averaging() const;
  void check_not_stranded();
  void check_still_frozen() const;
  void open_pass(bool synchronised, bool is_flush = false);
  void lay_out();
  void start_filling();
  void launch_ready();
  void finish_pass();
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

  // The present pass.
  Pass pass_;
  std::int64_t passes_ = 0;
  bool averaged_ = false;
  std::vector<Arrival> seen_;
  std::int64_t turn_ = 0;
  std::vector<bool> collected_;     // by trainable
  std::vector<Progress> progress_;  // by bucket
  std::size_t launched_ = 0;
  bool communicating_ = false;
  std::vector<Work> works_;
};

/// The reducer of the first of `params` that a wrapper trains, if any.
std::shared_ptr<Reducer> wrapper_of(at::TensorList params);

}  // namespace costep::detail
