// Optimizers that run costep's rules, in any placement within this process.

#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/scalar_tensor.h>

#include <algorithm>

#include "costep/checkpoint/format/plain.h"
#include "costep/checkpoint/parts/optimizer_part.h"
#include "costep/optim/optimizer.h"

namespace costep::checkpoint::detail {
namespace {

using costep::detail::ParamState;
using costep::detail::Placement;
using costep::detail::Run;
using costep::detail::StateShard;

/// Python allows a tensor of one element for any number.
double number_in(const Value& value) {
  const auto* tensor = std::get_if<at::Tensor>(&value.data);
  return tensor && tensor->numel() == 1 ? tensor->item<double>()
                                        : value.as<double>();
}

OptionValue option_like(const OptionValue& kind, const Value& saved) {
  if (std::holds_alternative<bool>(kind)) {
    return std::holds_alternative<bool>(saved.data) ? saved.as<bool>()
                                                    : number_in(saved) != 0;
  }
  if (std::holds_alternative<std::string>(kind)) {
    return saved.is_none() ? "" : saved.as<std::string>();
  }
  if (std::holds_alternative<double>(kind) ||
      std::holds_alternative<std::int64_t>(kind)) {
    return number_in(saved);
  }
  OptionTuple numbers;
  for (const Value& item : saved.as<Value::List>()) {
    numbers.push_back(item.is_none() ? std::nullopt
                                     : std::optional(number_in(item)));
  }
  return numbers;
}

Value value_of(const OptionValue& option) {
  return std::visit(
      []<class T>(const T& held) -> Value {
        if constexpr (std::is_arithmetic_v<T> || std::same_as<T, std::string>) {
          return held;
        } else {
          Value::List items;
          for (const std::optional<double> number : held) {
            number ? items.emplace_back(*number) : items.emplace_back();
          }
          Value tuple = std::move(items);
          tuple.tag = kTupleTag;
          return tuple;
        }
      },
      option);
}

std::optional<StateShard> own_shard(const OptimizerCore& core,
                                    std::size_t index) {
  return core.placement ? core.placement->shard_of(core, index) : std::nullopt;
}

void settle(OptimizerCore& core, bool keeps_shards = false) {
  core.kernels.settle();
  if (core.placement &&
      (!keeps_shards || core.view() != Placement::View::kOnDemand)) {
    core.placement->settle(core);
  }
}

bool is_counter(std::string_view name, const ParamGroup& group) {
  return name == "step" ||
         std::ranges::any_of(group.rule.erased().scalar_names,
                             [&](const char* scalar) {
                               return scalar != nullptr && name == scalar;
                             });
}

/// The number of the slot with that name, if there is one.
std::optional<int> slot_named(std::string_view name, const ParamGroup& group) {
  for (int k = 0; const Slot& slot : group.rule.erased().slots) {
    if (slot.name != nullptr && name == slot.name) {
      return k;
    }
    ++k;
  }
  return std::nullopt;
}

/// The run of the tensor `name` that goes with `run` of its parameter.
Run run_named(std::string_view name, const ParamGroup& group, const Run& run,
              at::ScalarType dtype) {
  const auto slot = slot_named(name, group);
  return slot ? run.of_slot(&group.rule.erased(), *slot, dtype) : run;
}

/// ParamState::restored(), without its copy where `read`, which nothing else
/// holds, is already what that would make.
ParamState state_from(const ParamGroup& group, const at::Tensor& param,
                      const NamedTensors& read, std::size_t index,
                      const Run* run = nullptr) {
  const auto is_ready = [&](const NamedTensors::value_type& item) {
    const at::Tensor& tensor = item.second;
    if (is_counter(item.first, group)) {
      return tensor.numel() == 1 && tensor.scalar_type() == at::kFloat &&
             tensor.item<float>() >= 0;
    }
    return !tensor.is_inference() && tensor.device() == param.device() &&
           tensor.dtype() == param.dtype() && tensor.sizes() == param.sizes() &&
           tensor.strides() == param.strides();
  };
  ParamState state = ParamState::from_named(group.rule.erased(), read, index);
  return state.fits(group, param, run) && std::ranges::all_of(read, is_ready)
             ? state
             : ParamState::restored(group, param, read, index, run);
}

at::Tensor read_run(const Json& node, const std::string& name,
                    const ParamGroup& group, const Run& run, Reader& reader) {
  const auto slot = slot_named(name, group);
  const bool is_coded =
      slot && tag_of(node) == kTensorTag &&
      scalar_type_of(*Record::parse(payload_of(node)).dtype) == at::kChar;
  if (is_coded && group.state_dtype != at::kChar) {  // the run may cut a block
    const at::Tensor values =
        costep::detail::decoded({}, reader.decode(node).as<at::Tensor>(),
                                group.rule.erased().slots.at(*slot), run.sizes);
    return at::empty_strided(run.sizes, run.strides, values.options())
        .copy_(values)
        .as_strided({run.end - run.begin}, {1}, run.begin)
        .clone();
  }
  const Run own =
      run_named(name, group, run, is_coded ? at::kChar : at::kFloat);
  return reader.read_run(node, own.sizes, own.strides, own.begin, own.end);
}

ParamState read_shard(const Json& node, const ParamGroup& group,
                      const at::Tensor& param, const Run& run,
                      std::size_t index, Reader& reader) {
  Value::Dict state;
  for (const auto& [name, member] : node.object()) {
    state.emplace_back(name, is_counter(name, group) || member.is_null()
                                 ? reader.decode(member)
                                 : read_run(member, name, group, run, reader));
  }
  return state_from(group, at::empty({run.end - run.begin}, param.options()),
                    named_tensors(state), index, &run);
}

std::function<void()> adoption(const std::shared_ptr<OptimizerCore>& core,
                               std::vector<ParamGroup> groups,
                               std::vector<ParamState> states, bool whole) {
  return [core, groups = std::move(groups), states = std::move(states), whole] {
    const std::scoped_lock lock(core->mutex);
    core->groups = groups;
    core->states = states;
    if (core->placement) {
      core->placement->adopt_state(*core, whole);
    }
    for (ParamState& state : core->states) {
      state.renewed = true;
    }
  };
}

class CorePart final : public OptimizerPart {
 public:
  explicit CorePart(std::shared_ptr<OptimizerCore> core)
      : core_(std::move(core)) {}

 private:
  Outline outline() override {
    const std::scoped_lock lock(core_->mutex);
    settle(*core_, /*keeps_shards=*/true);
    Outline present{.has_new_gradients = core_->has_new_gradients()};
    for (const ParamGroup& group : core_->groups) {
      present.groups.push_back(outline_of(group));
    }
    return present;
  }

  std::shared_ptr<OptimizerCore> core() const override { return core_; }

  Change prepare(const SavedOptimizer& saved, Reader& reader) override {
    return prepare_core(core_, saved, reader);
  }

  std::shared_ptr<OptimizerCore> core_;
};

}  // namespace

Outline::Group outline_of(const ParamGroup& group) {
  Outline::Group outline{std::string(group.rule.name()), {}, group.params};
  for (const auto& [name, option] : group.options()) {
    if (name != "state_dtype") {  // which the tensors show
      outline.options.emplace_back(name, value_of(option));
    }
  }
  return outline;
}

std::vector<ParamGroup> with_options(std::vector<ParamGroup> groups,
                                     const std::vector<Value>& options) {
  for (std::size_t g = 0; g < groups.size(); ++g) {
    OptionMap known = groups[g].rule.options();
    known.insert({{"max_grad_norm", 1.0},
                  {"master_weights", false},
                  {"stochastic_rounding", false}});
    OptionMap changes;
    for (const auto& [name, kind] : known) {
      if (const Value* saved = options.at(g).find(name);
          saved != nullptr &&
          (!saved->is_none() || std::holds_alternative<std::string>(kind))) {
        changes.emplace(name, option_like(kind, *saved));
      }
    }
    groups[g].set_options(changes);
  }
  return groups;
}

NamedTensors named_tensors(const Value& state) {
  NamedTensors tensors;
  for (const auto& [name, item] : state.as<Value::Dict>()) {
    if (std::holds_alternative<at::Tensor>(item.data)) {
      tensors.emplace(name, item.as<at::Tensor>());
    } else if (!item.is_none()) {
      tensors.emplace(name, at::scalar_tensor(item.as<double>(), at::kDouble));
    }
  }
  return tensors;
}

Json::Array save_core(OptimizerCore& core, const std::string& path,
                      Writer& writer, bool is_divided) {
  const std::scoped_lock lock(core.mutex);
  settle(core, is_divided);
  Json::Array states;
  core.for_each_param([&](const ParamGroup& group, std::size_t index,
                          const at::Tensor&) {
    const std::optional<StateShard> shard = own_shard(core, index);
    const ParamState& state = shard ? shard->state : core.states[index];
    Json::Object members;
    for (const auto& [name, tensor] : state.named(group.rule.erased())) {
      const std::string own = c10::str(path, ".", index, ".", name);
      if (!shard || is_counter(name, group)) {
        members.emplace_back(name, writer.encode(tensor, own));
        continue;
      }
      const Run run = run_named(name, group, shard->run, tensor.scalar_type());
      members.emplace_back(
          name,
          writer.encode_shard(tensor, run.begin, run.sizes, run.strides, own));
    }
    states.emplace_back(std::move(members));
  });
  return states;
}

Change prepare_core(const std::shared_ptr<OptimizerCore>& core,
                    const SavedOptimizer& saved, Reader& reader) {
  const std::scoped_lock lock(core->mutex);
  settle(*core, /*keeps_shards=*/true);
  // Such a state is loaded whole, since only a step may write the shared one.
  const bool whole = core->is(Placement::Kind::kFused);
  const bool was_whole = whole && core->view() != Placement::View::kOnDemand;
  std::vector<ParamGroup> groups = with_options(core->groups, saved.options);
  std::vector<ParamState> before;
  std::vector<ParamState> after;
  for (const ParamGroup& group : groups) {
    for (const at::Tensor& param : group.params) {
      const std::size_t index = after.size();
      const Json& node = saved.states.at(index);
      const std::optional<StateShard> shard =
          whole ? std::nullopt : own_shard(*core, index);
      before.push_back(shard ? shard->state : core->states[index]);
      after.push_back(
          shard ? read_shard(node, group, param, shard->run, index, reader)
                : state_from(group, param, named_tensors(reader.decode(node)),
                             index));
    }
  }
  return {adoption(core, std::move(groups), std::move(after), whole),
          adoption(core, core->groups, std::move(before), was_whole)};
}

PartPtr optimizer_part(const Optimizer& optimizer) {
  return std::make_shared<CorePart>(optimizer.core());
}

}  // namespace costep::checkpoint::detail
