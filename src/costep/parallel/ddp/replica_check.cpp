#include "costep/parallel/ddp/replica_check.h"

#include <ATen/ops/empty_strided.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_as_real.h>
#include <c10/util/hash.h>

#include <bit>

#include "costep/base/digest.h"
#include "costep/optim/backward_watch.h"
#include "costep/parallel/agreement.h"

namespace costep::detail {
namespace {

constexpr std::int64_t kSlices = 128;
constexpr int kBlindPasses = 16;  // after which steps count as unseen
constexpr int kPassesBetweenOccasions = 100;

std::optional<std::string> first_difference(const Group& channel,
                                            std::span<const Trainable> weights,
                                            std::vector<std::uint64_t> own) {
  std::vector<std::uint64_t> all(own.size() * channel.size());
  channel.all_gather_single(
      at::from_blob(all.data(), {std::ssize(all)}, at::kLong),
      at::from_blob(own.data(), {std::ssize(own)}, at::kLong));
  for (std::size_t i = 0; i < own.size(); ++i) {
    for (int rank = 1; rank < channel.size(); ++rank) {
      if (all[rank * own.size() + i] != all[i]) {
        return replicas_differ(weights[i].name, 0, rank);
      }
    }
  }
  return std::nullopt;
}

/// A digest of elements `begin` to `end` of a weight, in the agreed order.
std::uint64_t digest_of_run(const Trainable& weight, std::int64_t begin,
                            std::int64_t end) {
  at::Tensor values = weight.param;
  // Calls of ATen would take longer than the digest of a small model's slice.
  if (values.sizes() != weight.sizes) {
    values = values.detach().contiguous();
  } else if (values.strides() != weight.strides) {
    values = at::empty_strided(weight.sizes, weight.strides, values.options())
                 .copy_(values.detach());
  }
  if (!values.is_cpu()) {
    values = values.detach().cpu();
  }
  const std::int64_t item = values.element_size();
  return digest_of_bytes(
      static_cast<const std::byte*>(values.const_data_ptr()) + begin * item,
      (end - begin) * item);
}

/// The sum of a weight's bit patterns, which its device takes in place.
/// Integers wrap around, so the order of the sum does not matter.
std::uint64_t sum_of_bits(const Trainable& weight) {
  constexpr std::array kIntegers{at::kChar, at::kShort, at::kInt, at::kLong};
  at::Tensor values = weight.param.detach();
  if (values.is_complex()) {
    values = at::view_as_real(values);
  }
  const at::ScalarType type = kIntegers.at(std::countr_zero(values.itemsize()));
  return values.view(type).sum(type).item<std::int64_t>();
}

}  // namespace

void ReplicaCheck::observe(Moment now) {
  if (now == Moment::kBeforeStep && moment_ == Moment::kForward) {
    moment_ = now;
    read_.reset();
    // Before the first step, forward may have seen a perturbation.
    strikes_ = passes_without_step_ > kBlindPasses ? strikes_ : 0;
  }
  if (now != Moment::kForward) {
    passes_without_step_ = 0;
  }
  if (now != moment_ || read_ || passes_to_skip_ > 0) {
    return;
  }
  read_.emplace(weights_.size());
  if (is_occasional_) {
    std::ranges::transform(weights_, read_->begin(), sum_of_bits);
    return;
  }
  const auto size_of = [](const Trainable& weight) {
    return weight.param.is_cpu() ? weight.param.numel() : 0;
  };
  std::int64_t total = 0;
  for (const Trainable& weight : weights_) {
    total += size_of(weight);
  }
  const std::int64_t length = (total + kSlices - 1) / kSlices;
  std::int64_t begin = slice_ * length;  // from the start of the next weight
  for (std::size_t i = 0; i < weights_.size(); ++i) {
    const std::int64_t from = std::max<std::int64_t>(begin, 0);
    const std::int64_t to = std::min(begin + length, size_of(weights_[i]));
    (*read_)[i] = from < to ? digest_of_run(weights_[i], from, to) : 0;
    begin -= size_of(weights_[i]);
  }
}

std::optional<std::uint32_t> ReplicaCheck::digest() const {
  return read_ ? std::optional<std::uint32_t>(c10::get_hash(*read_))
               : std::nullopt;
}

void ReplicaCheck::conclude(const Group& channel, Agreement agreement) {
  auto read = std::exchange(read_, std::nullopt);
  if (++passes_without_step_ > kBlindPasses) {
    moment_ = Moment::kForward;
  }
  if (agreement == Agreement::kSame) {
    slice_ = (slice_ + 1) % kSlices;
    strikes_ = 0;
  }
  if (agreement != Agreement::kDifferent) {
    return;
  }
  if (moment_ != Moment::kForward) {
    moment_ = moment_ == Moment::kBeforeStep ? Moment::kAfterStep
                                             : Moment::kBeforeStep;
  }
  const int limit = moment_ == Moment::kForward ? 3 : 2;
  if (std::ranges::min(gather_numbers(channel, ++strikes_ - limit)) >= 0) {
    strikes_ = 0;
    refuse(first_difference(
               channel, weights_,
               read.value_or(std::vector<std::uint64_t>(weights_.size())))
               .value_or("the replicas differ"));
  }
}

void ReplicaCheck::set_occasional(bool is_occasional) {
  if (std::exchange(is_occasional_, is_occasional) != is_occasional) {
    passes_to_skip_ = is_occasional ? kPassesBetweenOccasions : 0;
    read_.reset();
  }
}

void ReplicaCheck::conclude_occasionally(const Group& channel, bool willing) {
  constexpr std::int64_t kUnwilling = -2;
  constexpr std::int64_t kUnread = -1;
  Agreement agreement = Agreement::kAllAbstain;
  if (passes_to_skip_ > 0) {
    --passes_to_skip_;
  } else {
    const std::optional<std::int64_t> own = digest();
    std::vector<std::int64_t> all =
        gather_numbers(channel, willing ? own.value_or(kUnread) : kUnwilling);
    std::erase(all, kUnread);
    if (!all.empty()) {
      const auto [least, most] = std::ranges::minmax(all);
      if (least != kUnwilling) {
        agreement = least == most ? Agreement::kSame : Agreement::kDifferent;
      }
      if (agreement != Agreement::kDifferent) {
        passes_to_skip_ = kPassesBetweenOccasions;
      }
    }
  }
  conclude(channel, agreement);
}

std::optional<std::string> compare_weights(const Group& channel,
                                           std::span<const Trainable> weights) {
  std::vector<std::uint64_t> digests;
  for (const Trainable& weight : weights) {
    digests.push_back(digest_of_run(weight, 0, weight.param.numel()));
  }
  return all_equal(channel, c10::get_hash(digests))
             ? std::nullopt
             : first_difference(channel, weights, std::move(digests));
}

}  // namespace costep::detail
