// DiLoCoAverager's schedule and exchanges.
//
// Each parameter has *global* weights, alike on all ranks, and a rank's own
// *local* ones. The parameters are cut into *fragments*, and each fragment has
// one *turn* in a period. At its turn, a parameter's *change* (global - local)
// is averaged. `delay` steps later the outer rule applies that mean to the
// global weights as a gradient, and the rank takes those. What compression
// loses is the *residual*, which is added to the next change.

#include "costep/averaging/diloco.h"

#include <ATen/OpMathType.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <cmath>

#include "costep/averaging/batches.h"
#include "costep/averaging/compression.h"
#include "costep/averaging/diloco_track.h"
#include "costep/optim/step.h"

namespace costep {
namespace {

/// Bounds the temporaries of an exchange.
constexpr std::int64_t kPacketBytes = 16 << 20;

constexpr std::chrono::seconds kLastExchangeWait(5);

AnyRule outer_rule(const DiLoCoOptions& options) {
  return options.outer.value_or(default_outer_rule(options.compression));
}

std::string describe_diloco(std::int64_t period, const DiLoCoOptions& options) {
  constexpr std::array kNames{"none", "bfloat16", "int8", "sparse"};
  const AnyRule outer = outer_rule(options);
  std::string text = c10::str(
      "DiLoCo with period ", period, "\nfragments ", options.fragments,
      "\ndelay ", options.delay, "\nkeep_local ", options.keep_local,
      "\ncompression ", kNames.at(static_cast<int>(options.compression)),
      "\ndensity ", options.density, "\nerror_decay ", options.error_decay,
      "\nthe outer rule ", outer.name());
  for (const auto& [name, option] : outer.options()) {
    text += "\nthe outer " + name + " " + detail::text_of(option);
  }
  return text;
}

void check_diloco(std::int64_t period, const DiLoCoOptions& options) {
  detail::check_period(period);
  if (options.fragments < 1 || options.fragments > period) {
    detail::refuse("fragments must be from 1 to the period, ", period,
                   ", but is ", options.fragments);
  }
  if (options.delay < 0 || options.delay >= period) {
    detail::refuse("delay must be 0 or more and below the period, ", period,
                   ", but is ", options.delay);
  }
  if (std::isnan(options.keep_local) || options.keep_local < 0 ||
      options.keep_local >= 1) {
    detail::refuse("keep_local must be 0 or more and below 1, but is ",
                   options.keep_local);
  }
  if (std::isnan(options.density) || options.density <= 0 ||
      options.density > 1) {
    detail::refuse("density must be above 0 and at most 1, but is ",
                   options.density);
  }
  if (std::isnan(options.error_decay) || options.error_decay < 0 ||
      options.error_decay > 1) {
    detail::refuse("error_decay must be from 0 to 1, but is ",
                   options.error_decay);
  }
  if (options.outer && options.outer->erased().sparse == Sparse::kRowsOnly) {
    detail::refuse(options.outer->name(),
                   " cannot be the outer rule, since changes are dense");
  }
}

/// Keeps the parameters whose middle lies in that one of `count` equal parts.
void keep_fragment(std::vector<at::Tensor>& params, std::int64_t fragment,
                   std::int64_t count) {
  std::int64_t total = 1;
  for (const at::Tensor& param : params) {
    total += param.defined() ? param.numel() : 0;
  }
  std::int64_t start = 0;
  for (at::Tensor& param : params) {
    const std::int64_t size = param.defined() ? param.numel() : 0;
    if ((start + size / 2) * count / total != fragment) {
      param.reset();
    }
    start += size;
  }
}

bool any_defined(at::TensorList tensors) {
  return std::ranges::any_of(tensors, &at::Tensor::defined);
}

void take_mean(const Group& group,
               const std::shared_ptr<const detail::CompressedMean>& compressed,
               const at::Tensor& change, const at::Tensor& residual) {
  if (!compressed) {
    group.all_reduce(change, ReduceOp::kAvg);
    return;
  }
  try {
    compressed->run(change, residual);
  } catch (const std::exception& error) {
    compressed->abort(error.what());  // peers may wait on its other channel
    throw;
  }
}

}  // namespace

SGD default_outer_rule(Compression compression) {
  return compression == Compression::kSparse
             ? SGD{.lr = 2}
             : SGD{.lr = 0.7, .momentum = 0.9, .nesterov = true};
}

DiLoCoAverager::DiLoCoAverager(std::int64_t period, std::int64_t warmup_steps,
                               const Group& group, const DiLoCoOptions& options)
    : ModelAverager(group, warmup_steps, describe_diloco(period, options)),
      period_(period),
      options_(options),
      outer_{.rule = outer_rule(options)} {
  check_diloco(period, options);
  channel_ = options.delay > 0 ? group.duplicate() : group;
  if (options.compression != Compression::kNone) {
    compressed_ = std::make_shared<detail::CompressedMean>(group, options);
  }
}

// The peers need this rank's part of an exchange, but may never send their own.
DiLoCoAverager::~DiLoCoAverager() {
  const auto ends = [](const Track& track) {
    try {
      return track.work.wait_for(kLastExchangeWait);
    } catch (const std::exception&) {
      return true;
    }
  };
  if (!std::ranges::all_of(tracks_, ends)) {
    const char* reason = "its averager was destroyed during an exchange";
    channel_.abort(reason);
    if (compressed_) {
      compressed_->abort(reason);
    }
  }
}

/// The last fragment starts at the end of the period.
std::optional<std::int64_t> DiLoCoAverager::starting_fragment() const {
  if (steps() <= warmup_steps()) {
    return std::nullopt;
  }
  const std::int64_t done = (steps() - warmup_steps() - 1) % period_ + 1;
  const std::int64_t started = done * options_.fragments / period_;
  return started > (done - 1) * options_.fragments / period_
             ? std::optional(started - 1)
             : std::nullopt;
}

bool DiLoCoAverager::is_due() const {
  return steps() == warmup_steps() || starting_fragment() ||
         std::ranges::any_of(tracks_, [&](const Track& track) {
           return track.change.defined() && track.due <= steps();
         });
}

void DiLoCoAverager::average(at::TensorList params,
                             const ExtraTensors& extras) {
  const c10::InferenceMode lasting_tensors(false);
  const c10::NoGradGuard no_grad;
  const bool first = steps() == warmup_steps();
  const std::optional<std::int64_t> fragment = starting_fragment();
  std::vector<at::Tensor> turn = detail::trainable(params);
  if (!first) {
    keep_fragment(turn, fragment.value_or(-1), options_.fragments);
  }
  fit_tracks(params);

  std::vector<at::Tensor> newcomers(params.size());
  for (std::size_t i = 0; i < params.size(); ++i) {
    Track& track = tracks_[i];
    if (track.change.defined() && !params[i].requires_grad()) {
      // If it thaws, its next turn measures this change again.
      track.work.wait();
      track.change.reset();
      track.residual.reset();
    }
    if (track.change.defined() && (track.due <= steps() || turn[i].defined())) {
      apply_change(i, params[i], options_.keep_local);
    }
    if (!track.global.defined()) {
      std::swap(newcomers[i], turn[i]);
    }
  }
  const bool round_ends = first || fragment == options_.fragments - 1;
  if (any_defined(newcomers) || (round_ends && extras)) {
    average_plainly(newcomers, round_ends ? extras : std::nullopt);
  }
  if (any_defined(turn)) {
    options_.delay > 0 ? exchange_in_background(turn) : exchange_now(turn);
  }
}

void DiLoCoAverager::reset() {
  wait();
  tracks_.clear();
}

void DiLoCoAverager::wait() const {
  for (const Track& track : tracks_) {
    track.work.wait();
  }
}

void DiLoCoAverager::average_plainly(at::TensorList params,
                                     const ExtraTensors& extras) {
  detail::average_together(group(), occasion() + ", a plain one", params,
                           extras);
  for (std::size_t i = 0; i < params.size(); ++i) {
    if (params[i].defined()) {
      tracks_[i].global =
          params[i].to(at::toOpMathType(params[i].scalar_type()),
                       /*non_blocking=*/false, /*copy=*/true);
    }
  }
}

DiLoCoAverager::Packet DiLoCoAverager::pack(
    at::TensorList params, const std::vector<std::size_t>& batch) {
  std::int64_t length = 0;
  for (const std::size_t i : batch) {
    length += params[i].numel();
  }
  Packet packet;
  packet.change = tracks_[batch[0]].global.new_empty(
      {compressed_ ? compressed_->padded(length) : length});
  packet.change.slice(0, length).zero_();
  if (compressed_) {
    packet.residual = packet.change.new_zeros(packet.change.sizes());
  }
  std::int64_t start = 0;
  for (const std::size_t i : batch) {
    const auto place_in = [&](const at::Tensor& flat) {
      return flat.narrow(0, start, params[i].numel()).view(params[i].sizes());
    };
    Track& track = tracks_[i];
    track.change = place_in(packet.change).copy_(track.global).sub_(params[i]);
    if (track.residual.defined()) {
      track.change.add_(track.residual);
    }
    track.residual = compressed_ ? place_in(packet.residual) : at::Tensor();
    track.due = steps() + options_.delay;
    start += params[i].numel();
  }
  return packet;
}

void DiLoCoAverager::exchange_now(at::TensorList params) {
  detail::require_same_tensors(channel_, occasion(), params);
  for (const auto& batch : detail::batches_of(params, kPacketBytes)) {
    const Packet packet = pack(params, batch);
    try {
      take_mean(channel_, compressed_, packet.change, packet.residual);
    } catch (...) {
      for (const std::size_t i : batch) {
        tracks_[i].change.reset();  // not a mean, so it must never be applied
      }
      throw;
    }
    for (const std::size_t i : batch) {
      apply_change(i, params[i], 0);
    }
  }
}

void DiLoCoAverager::exchange_in_background(at::TensorList params) {
  std::vector<Packet> packets;
  std::vector<at::Tensor> changes(params.size());
  std::vector<at::Tensor> used;
  for (const auto& batch : detail::batches_of(params, kPacketBytes)) {
    packets.push_back(pack(params, batch));
    used.insert(used.end(), {packets.back().change, packets.back().residual});
    for (const std::size_t i : batch) {
      changes[i] = tracks_[i].change;
    }
  }
  const Work work = channel_.async(
      [packets, changes, compressed = compressed_,
       why = occasion()](const Group& channel) {
        detail::require_same_tensors(channel, why, changes);
        for (const Packet& packet : packets) {
          take_mean(channel, compressed, packet.change, packet.residual);
        }
      },
      used);
  for (std::size_t i = 0; i < params.size(); ++i) {
    if (params[i].defined()) {
      tracks_[i].work = work;
    }
  }
}

void DiLoCoAverager::apply_change(std::size_t index, const at::Tensor& param,
                                  double keep_local) {
  Track& track = tracks_[index];
  track.work.wait();
  detail::Step outer_step({});
  outer_step.add(outer_, index, track.global, track.change, track.outer);
  outer_step.run({});
  track.change.reset();
  if (keep_local == 0) {
    param.copy_(track.global);
  } else {
    param.lerp_(track.global.to(param.scalar_type()), 1 - keep_local);
  }
}

}  // namespace costep
