// A *family* of GPU kernels serves one rule and one way of storing parameters
// and state. Before its first use on a device, it takes a few steps on a small
// tensor, and so does the CPU. Unless the two agree, ATen does its work.

#include <ATen/ops/arange.h>
#include <c10/core/GradMode.h>

#include <map>
#include <mutex>
#include <typeindex>

#include "costep/base/log.h"
#include "costep/optim/step.h"

namespace costep::detail {
namespace {

/// Enough for more than one block, and for a tail that no wide access takes.
constexpr std::int64_t kTrialElements = 20011;

/// The weights, the gradient's norm and the state after a few steps.
std::vector<at::Tensor> trial(const ParamGroup& group, at::ScalarType dtype,
                              c10::Device device) {
  const at::Tensor ramp = at::arange(kTrialElements, at::kDouble);
  const at::Tensor param = ramp.sin().div(8).to(device, dtype);
  ParamState state;
  double norm = 0;
  for (int round = 1; round <= 3; ++round) {
    Step step({.aten = false, .trusts_gpu = true}, 1);
    step.add(group, 0, param, ramp.mul(round).cos().to(device, dtype), state);
    norm = step.run({}).grad_norm.value();
  }
  std::vector results{param.cpu(), ramp.new_full({1}, norm)};
  for (const at::Tensor* kept : state.per_element()) {
    if (kept->defined() && kept->is_floating_point()) {
      results.push_back(kept->cpu());
    }
  }
  return results;
}

void check_family(ParamGroup group, at::ScalarType dtype, c10::Device device) {
  const c10::NoGradGuard no_grad;
  const StateMode mode;
  group.params.clear();
  group.rule = group.rule.with({{"lr", 0.01}});
  group.max_grad_norm = 1e30;  // which is measured, and clips nothing
  const auto expected = trial(group, dtype, at::kCPU);
  const auto actual = trial(group, dtype, device);
  for (std::size_t i = 0; i < expected.size(); ++i) {
    const double tolerance = expected[i].element_size() < 4 ? 2e-2 : 1e-5;
    if (!actual.at(i).allclose(expected[i], tolerance, 1e-7,
                               /*equal_nan=*/true)) {
      throw Error("their results differ from the CPU's");
    }
  }
}

}  // namespace

[[gnu::noinline]] bool Kernels::has_gpu_kernel(const ParamGroup& group,
                                               const at::Tensor& param) const {
  const ErasedRule& rule = group.rule.erased();
  const at::ScalarType dtype = c10::toRealValueType(param.scalar_type());
  const c10::Device device = param.device();
  if (aten || trusts_gpu || rule.is_whole || group.differentiable) {
    return trusts_gpu;
  }
  using Family = std::tuple<std::type_index, at::ScalarType, bool,
                            std::optional<at::ScalarType>, bool,
                            c10::DeviceType, c10::DeviceIndex>;
  static std::mutex mutex;
  static std::map<Family, bool> verdicts;
  const std::scoped_lock lock(mutex);
  const auto [verdict, is_new] = verdicts.try_emplace(
      {*rule.type, dtype, group.master_weights, group.state_dtype,
       group.stochastic_rounding, device.type(), device.index()});
  try {
    const auto* runtime = is_new ? runtime_for(device) : nullptr;
    if (runtime != nullptr && runtime->has(*rule.type)) {
      check_family(group, dtype, device);
      verdict->second = true;
    }
  } catch (const c10::OutOfMemoryError&) {
    verdicts.erase(verdict);  // which says nothing about the kernels
    throw;
  } catch (const std::exception& error) {
    const std::string why = error.what();
    log_line(c10::str("the kernels of ", rule.name, " for ", dtype, " on ",
                      device, " are not used, since ",
                      why.substr(0, why.find('\n'))));
  }
  return verdict->second;
}

}  // namespace costep::detail
