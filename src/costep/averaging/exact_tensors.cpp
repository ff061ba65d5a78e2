#include "costep/averaging/exact_tensors.h"

#include <ATen/OpMathType.h>
#include <ATen/ops/where.h>

#include "costep/averaging/batches.h"

namespace costep::detail {
namespace {

/// The exact weights of a parameter whose optimizer keeps master weights.
class StandIn {
 public:
  /// `master` is undefined if this rank has not updated `param` yet. Other
  /// ranks may have, so the stand-in is as wide as a master even then.
  StandIn(at::Tensor param, const at::Tensor& master);

  /// The master's memory, or `param` if it needs no master.
  const at::Tensor& tensor() const { return tensor_; }

  /// Gives the parameter and its master what the averager left in tensor().
  void write_back() const;

 private:
  at::Tensor param_;
  at::Tensor master_;
  at::Tensor tensor_;
};

StandIn::StandIn(at::Tensor param, const at::Tensor& master)
    : param_(std::move(param)), tensor_(param_) {
  const at::ScalarType wide = at::toOpMathType(param_.scalar_type());
  if (wide == param_.scalar_type() || !param_.requires_grad()) {
    return;
  }
  const StateMode mode;
  if (master.defined() && master.scalar_type() == wide &&
      master.device() == param_.device() && master.sizes() == param_.sizes()) {
    master_ = master.variable_data();
    // As in a step, a parameter that was assigned wins over its master copy.
    master_.copy_(at::where(master_.to(param_.scalar_type()).eq(param_),
                            master_, param_));
    tensor_ = master_.variable_data();
  } else {
    tensor_ = param_.to(wide);
  }
  tensor_.set_requires_grad(true);
  // PyTorch's averagers skip what has no gradient.
  tensor_.mutable_grad() = param_.grad();
}

void StandIn::write_back() const {
  if (tensor_.is_same(param_)) {
    return;
  }
  const c10::NoGradGuard no_grad;
  // PyTorch's averagers move a tensor to new memory.
  if (master_.defined() && !master_.is_alias_of(tensor_)) {
    master_.copy_(tensor_);
  }
  param_.variable_data().copy_(tensor_);
}

}  // namespace

void require_local_update(OptimizerCore& core) {
  const std::scoped_lock lock(core.mutex);
  if (core.placement) {
    core.placement->require_local_update(core);
  }
}

void average_exactly(OptimizerCore& core, bool with_moments, Average average) {
  std::vector<at::Tensor> weights;
  std::vector<StandIn> stand_ins;
  NamedTensors moments;
  {
    const std::scoped_lock lock(core.mutex);
    require_local_update(core);
    core.for_each_param([&](const ParamGroup& group, std::size_t index,
                            const at::Tensor& param) {
      if (with_moments && group.state_dtype == at::kChar) {
        refuse(
            "average_state cannot average a state in 8 bits; use a "
            "state_dtype of bfloat16");
      }
      const ParamState& state = core.states[index];
      weights.push_back(
          group.master_weights
              ? stand_ins.emplace_back(param, state.master).tensor()
              : param);
      const ParamState slots{.slots = with_moments ? state.slots
                                                   : ParamState().slots};
      for (const auto& [name, tensor] : slots.named(group.rule.erased())) {
        moments.emplace(c10::str(name, kOfParameter, index), tensor);
      }
    });
  }
  average(weights, moments);
  std::ranges::for_each(stand_ins, &StandIn::write_back);
}

}  // namespace costep::detail
