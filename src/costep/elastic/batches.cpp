#include "costep/elastic/batches.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/randperm.h>

#include "costep/error.h"

namespace costep::elastic {

Batches::Batches(std::int64_t samples, std::int64_t batch_size, bool shuffle,
                 std::uint64_t seed)
    : samples_(samples), batch_(batch_size), shuffle_(shuffle), seed_(seed) {
  if (samples < 1 || batch_size < 1) {
    costep::detail::refuse("Batches needs at least one sample and a positive ",
                           "batch size, but got ", samples, " and ",
                           batch_size);
  }
}

Share Batches::share(std::int64_t index, int rank, int size) {
  if (index < 0 || rank < 0 || rank >= size) {
    costep::detail::refuse("there is no share for rank ", rank, " of ", size,
                           " in step ", index);
  }
  if (const std::int64_t pass = index / steps_per_pass(); pass != pass_) {
    constexpr std::uint64_t kApart =
        0x9e3779b97f4a7c15;  // of two seeds' passes
    order_ = shuffle_ ? at::randperm(samples_,
                                     at::make_generator<at::CPUGeneratorImpl>(
                                         seed_ * kApart + pass),
                                     at::kLong)
                      : at::arange(samples_, at::kLong);
    pass_ = pass;
  }
  const std::int64_t first = index % steps_per_pass() * batch_;
  const std::int64_t count = std::min(batch_, samples_ - first);
  const std::int64_t begin = count * rank / size;
  const std::int64_t own = count * (rank + 1) / size - begin;
  return {
      order_.narrow(0, first + begin, std::max<std::int64_t>(own, 1)).clone(),
      static_cast<double>(own * size) / static_cast<double>(count)};
}

}  // namespace costep::elastic
