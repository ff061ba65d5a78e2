#include "costep/optim/step.h"

#include <ATen/Parallel.h>
#include <dlfcn.h>

#include <algorithm>
#include <cmath>

#include "costep/base/torch_private.h"
#include "costep/detail/kernels/types.h"
#include "costep/error.h"
#include "costep/kernels/driver.h"
#include "costep/optim/gradients.h"
#include "costep/optim/inspect.h"
#include "costep/optim/whole/update.h"

namespace costep::detail {
namespace {

/// A graph would repeat this step's constants in every later step.
[[gnu::noinline]] void refuse_capture(c10::Device device) {
  if (!device.is_cuda()) {
    return;
  }
  // c10 cannot tell before PyTorch 2.14, so this asks the driver that it
  // loaded.
  static const auto is_capturing = reinterpret_cast<int (*)(void*, int*)>(dlsym(
      dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), "cuStreamIsCapturing"));
  const c10::Stream stream =
      torch_private::VirtualGuardImpl(at::kCUDA).getStream(device);
  int status = 0;
  if (is_capturing != nullptr &&
      is_capturing(stream.native_handle(), &status) == 0 && status != 0) {
    refuse("a CUDA graph cannot capture a step; call step() outside the graph");
  }
}

/// Refuses what whole-tensor rules, coded state and autograd cannot take.
[[gnu::noinline]] void check_unusual(const ParamGroup& group, std::size_t index,
                                     const at::Tensor& param,
                                     const at::Tensor& grad, const Run* run) {
  const ErasedRule& rule = group.rule.erased();
  if (rule.is_whole) {
    check_shape(rule, run != nullptr ? run->sizes : param.sizes(), index);
  }
  const bool is_subclass = param.key_set().has(c10::DispatchKey::Python);
  if ((rule.is_whole || may_dither(group)) &&
      (is_subclass || param.is_complex())) {
    refuse(rule.is_whole ? rule.name : "state_dtype or stochastic_rounding",
           " does not support ",
           is_subclass ? "subclasses such as DTensor" : "complex parameters",
           ", and parameter ", index, " is one");
  }
  if (group.differentiable && param.is_leaf() && param.requires_grad()) {
    refuse("with differentiable=True autograd cannot update parameter ", index,
           " in place, since it is a leaf; give the optimizer a clone of it");
  }
  if (group.differentiable && grad.layout() != at::kStrided) {
    refuse("with differentiable=True gradients must be dense, but that of ",
           "parameter ", index, " is not");
  }
}

/// The dtype of the parameters that have `format`, if they are real.
at::ScalarType dtype_of(kernels::Format format) {
  return kernels::with_types(format, []<class P, class S>(P, S) {
    return c10::CppTypeToScalarType<P>::value;
  });
}

kernels::Scaling scaling_of(const ParamGroup& group) {
  kernels::Scaling scaling{.maximize = group.rule.erased().maximize};
  scaling.max_norm = group.max_grad_norm.value_or(scaling.max_norm);
  return scaling;
}

/// The options as `device` can read them.
class TermsOn {
 public:
  TermsOn(c10::Device device, const StepOptions& options)
      : terms{.scale = options.grad_scale / options.loss_scale.value_or(1),
              .skips_overflow = options.loss_scale.has_value(),
              .has_norm = options.grad_norm.has_value(),
              .norm = options.grad_norm.value_or(0)} {
    terms.divisor = fetch(options.scaler_scale, device, divisor_);
    terms.found_inf = fetch(options.found_inf, device, found_inf_);
  }

  kernels::Terms terms;

 private:
  static const float* fetch(const at::TensorBase& number, c10::Device device,
                            at::Tensor& kept) {
    if (!number.defined()) {
      return nullptr;
    }
    kept = at::Tensor(number).to(device, at::kFloat);
    return kept.const_data_ptr<float>();
  }

  at::Tensor divisor_;
  at::Tensor found_inf_;
};

Measured measured_for(const StepOptions& options, bool clips) {
  const bool all = options.loss_scale.has_value();
  return {all || (clips && !options.grad_norm), all};
}

}  // namespace

void check_step_options(const StepOptions& options) {
  if (!std::isfinite(options.grad_scale)) {
    refuse("grad_scale must be finite, but is ", options.grad_scale);
  }
  if (options.loss_scale &&
      (*options.loss_scale <= 0 || !std::isfinite(*options.loss_scale))) {
    refuse("loss_scale must be finite and above 0, but is ",
           *options.loss_scale);
  }
  if (options.grad_norm && *options.grad_norm < 0) {
    refuse("grad_norm must not be negative, but is ", *options.grad_norm);
  }
  for (const auto* number : {&options.scaler_scale, &options.found_inf}) {
    if (number->defined() && number->numel() != 1) {
      refuse("scaler_scale and found_inf must be one number each, but one has ",
             "shape ", number->sizes());
    }
  }
}

Step::Step(const Kernels& kernels, std::size_t capacity) : kernels_(kernels) {
  kernels_.settle();
  entries_.reserve(capacity);
}

// Flattened, so that its checks share their loads. What is rare is noinline.
[[gnu::flatten, gnu::hot]] void Step::add(const ParamGroup& group,
                                          std::size_t index,
                                          const at::Tensor& param,
                                          const at::Tensor& grad,
                                          ParamState& state, const Run* run) {
  const ErasedRule& rule = group.rule.erased();
  check_gradient(rule.name, index, param, grad);
  const auto format = format_of(param.scalar_type(), group.master_weights);
  if (!format) {
    refuse(rule.name, ": parameter ", index, " is ", param.scalar_type(),
           ", but must be float16, bfloat16, float32, float64 or complex");
  }
  if (rule.is_whole || may_dither(group) || group.differentiable) {
    check_unusual(group, index, param, grad, run);
  }
  Entry entry{&group, &param, usable_gradient(rule, index, grad),
              &state, &state, {},
              {},     run,    index};
  if (!state.fits(group, param, run)) {
    entry.next =
        &renewed_.emplace_front(state.completed(group, param, index, run));
    for (int k = 0; k < kMaxSlots; ++k) {
      entry.now.fresh |=
          entry.next->slots[k].defined() && !state.slots[k].defined();
    }
  }
  if (counts_steps(group)) {
    entry.now.step = number_in(entry.next->step) + 1;
  }
  if (rule.scalar_names[0] != nullptr) {
    for (int i = 0; i < 2 && rule.scalar_names[i] != nullptr; ++i) {
      entry.now.carried[i] = number_in(entry.next->scalars[i]);
    }
    entry.scalars = rule.advance(entry.now.carried, entry.now.step);
    entry.now.scalar = entry.scalars[0];
  }

  const bool by_element = !rule.is_whole && !group.differentiable;
  const bool in_kernel = has_kernel(entry) && by_element;
  const auto span = in_kernel || (by_element && has_memory(param))
                        ? as_span(entry.operands(), entry.now)
                        : std::nullopt;
  if (span && in_kernel) {
    batch_for(batches_, group, *format,
              param.is_cpu() ? at::kCPU : param.device(), entries_.capacity())
        .spans.push_back(*span);
  } else {
    // Dithering follows positions in a tensor, which a list would lose.
    (span && !may_dither(group) ? listed_ : unbatched_)
        .push_back(entries_.size());
  }
  clips_ |= group.max_grad_norm.has_value();
  entries_.push_back(std::move(entry));
}

UpdateOperands Step::Entry::operands() const {
  UpdateOperands all{*param, grad, group->rule.erased(), *next};
  if (may_dither(*group)) {
    const auto step = static_cast<std::int64_t>(std::min(now.step, 0x1p62));
    all.rounding = {
        coding_of(*group, param->scalar_type()),
        {static_cast<std::uint32_t>(run != nullptr ? run->begin : 0),
         kernels::scramble(
             kernels::scramble(static_cast<std::uint32_t>(index)) +
             static_cast<std::uint32_t>(step))}};
  }
  return all;
}

bool Step::has_kernel(const Entry& entry) {
  const at::Tensor& param = *entry.param;
  if (is_plain(param)) {
    return !kernels_.aten;
  }
  if (entries_.empty() || entries_.back().param->is_cpu()) {
    refuse_capture(param.device());
  }
  if (!is_plain_on_gpu(param)) {
    return false;
  }
  const Entry* last = asked_ ? &entries_[asked_->first] : nullptr;
  if (last == nullptr || last->group != entry.group ||
      last->param->dtype() != param.dtype() ||
      last->param->device() != param.device()) {
    asked_ = {entries_.size(), kernels_.has_gpu_kernel(*entry.group, param)};
  }
  return asked_->second;
}

SquaredNorms Step::measure(double scale, Measured measured) const {
  std::vector<Gradient> gradients;
  gradients.reserve(entries_.size());
  for (const Entry& entry : entries_) {
    gradients.push_back({entry.group, entry.grad});
  }
  return squared_norms(kernels_, gradients, scale, measured);
}

std::optional<c10::Device> Step::only_gpu() const {
  if (batches_.empty() || !listed_.empty() || !unbatched_.empty()) {
    return std::nullopt;
  }
  const c10::Device device = batches_.front().device;
  return !device.is_cpu() &&
                 std::ranges::count(batches_, device, &Batch::device) ==
                     std::ssize(batches_)
             ? std::optional(device)
             : std::nullopt;
}

StepResult Step::run(const StepOptions& options, Measure measure_all) {
  check_step_options(options);
  const Measured measured = measured_for(options, clips_);
  const bool depends_on_gpu = measured.clipped ||
                              options.scaler_scale.defined() ||
                              options.found_inf.defined();
  if (const auto gpu = only_gpu(); gpu && depends_on_gpu && !measure_all) {
    return run_on_gpu(*gpu, options);
  }
  const TermsOn host(at::kCPU, options);
  SquaredNorms norms;
  if (measured.clipped) {
    const double scale = host.terms.whole_scale();
    norms =
        measure_all ? measure_all(scale, measured) : measure(scale, measured);
  }
  const kernels::Verdict verdict = host.terms.judge(norms);
  if (!verdict.skipped) {
    update(verdict, nullptr);
    commit();
  }
  return result_of(verdict, clips_);
}

StepResult Step::run_on_gpu(c10::Device device, const StepOptions& options) {
  const auto pending = std::make_shared<PendingStep>(
      GpuVerdict(device, batches_, measured_for(options, clips_),
                 TermsOn(device, options).terms),
      clips_);
  update({}, pending->verdict.on_device());
  const bool may_skip = options.loss_scale || options.found_inf.defined();
  // New state could not be taken back, so a step that creates it waits.
  if (!options.non_blocking || (may_skip && !renewed_.empty())) {
    const kernels::Verdict verdict = pending->verdict.wait();
    if (!verdict.skipped) {
      commit();
    }
    return result_of(verdict, clips_);
  }
  for (std::size_t i = 0; may_skip && i < entries_.size(); ++i) {
    const auto remember = [&](const at::Tensor& tensor, double after) {
      pending->counters.push_back(
          {tensor, number_in(tensor), static_cast<float>(after)});
    };
    const Entry& entry = entries_[i];
    if (counts_steps(*entry.group)) {
      remember(entry.state->step, entry.now.step);
    }
    for (int k = 0; k < 2 && entry.state->scalars[k].defined(); ++k) {
      remember(entry.state->scalars[k], entry.scalars[k]);
    }
  }
  commit();
  *kernels_.last = pending;
  return {.pending = pending};
}

void Step::update_listed(const kernels::Verdict& verdict) const {
  struct List {
    const Entry* first;
    std::vector<UpdateOperands> operands;
  };
  std::vector<List> lists;
  for (const std::size_t i : listed_) {
    const Entry& entry = entries_[i];
    auto list = std::ranges::find_if(lists, [&](const List& each) {
      return each.first->group == entry.group && each.first->now == entry.now &&
             each.first->param->dtype() == entry.param->dtype() &&
             each.first->param->device() == entry.param->device();
    });
    (list != lists.end() ? *list : lists.emplace_back(List{&entry, {}}))
        .operands.push_back(entry.operands());
  }
  for (const auto& [first, operands] : lists) {
    update_list(kernels_, operands, first->now,
                scaling_of(*first->group).factor(verdict));
  }
}

void Step::update(const kernels::Verdict& verdict,
                  const kernels::Verdict* on_device) const {
  // These allocate and so can fail; they go first, while little has changed.
  update_listed(verdict);
  std::vector<WholeUpdate> wholes;
  for (const std::size_t i : unbatched_) {
    const Entry& entry = entries_[i];
    const double scale = scaling_of(*entry.group).factor(verdict);
    if (entry.group->rule.erased().is_whole) {
      wholes.push_back(
          {entry.operands(),
           entry.run != nullptr ? entry.run->sizes : entry.param->sizes(),
           entry.now, scale});
    } else if (entry.group->differentiable) {
      update_differentiably(kernels_, entry.operands(), entry.now, scale);
    } else {
      update_any(kernels_, entry.operands(), entry.now, scale);
    }
  }
  if (!wholes.empty()) {
    update_whole(kernels_, wholes);
  }
  const auto launch = [&](const Batch& batch) {
    const kernels::Scaling scaling = scaling_of(*batch.group);
    const auto coding = coding_of(*batch.group, dtype_of(batch.format));
    if (!batch.device.is_cpu()) {
      update_on_gpu(batch, {scaling, verdict, on_device, coding});
      return;
    }
    kernels::share_out(batch.format, coding, batch.spans,
                       [&](std::span<const kernels::Span> share) {
                         update_spans(kernels_, batch.group->rule.erased(),
                                      batch.format, coding,
                                      scaling.factor(verdict), share);
                       });
  };
  for (const Batch& batch : batches_) {
    const bool serial = batch.device.is_cpu() && at::get_num_threads() == 1;
    if (serial || !kernels::any_overlap(batch.format, batch.spans)) {
      launch(batch);
      continue;
    }
    // Threads would race on shared memory, so its parameters take turns.
    for (const kernels::Span& span : batch.spans) {
      launch({batch.group, batch.format, batch.device, {span}});
    }
  }
}

[[gnu::flatten]] void Step::commit() {
  for (const Entry& entry : entries_) {
    if (entry.next != entry.state) {
      *entry.state = std::move(*entry.next);
    }
    const ErasedRule& rule = entry.group->rule.erased();
    if (counts_steps(*entry.group)) {
      number_in(entry.state->step) = static_cast<float>(entry.now.step);
    }
    for (int i = 0; i < 2 && rule.scalar_names[i] != nullptr; ++i) {
      number_in(entry.state->scalars[i]) = entry.scalars[i];
    }
    // The kernels' writes bypass autograd, which must learn that what a graph
    // has saved is gone.
    entry.param->unsafeGetTensorImpl()->bump_version();
  }
}

}  // namespace costep::detail
