// DiLoCoAverager's state. "parameters" lists each one's Track as a dict, or
// nothing for one that has never been averaged.

#include <ATen/OpMathType.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "costep/averaging/batches.h"
#include "costep/averaging/diloco.h"
#include "costep/averaging/diloco_track.h"

namespace costep {

using checkpoint::Value;

Value DiLoCoAverager::state_dict() const {
  wait();
  Value::List tracks;
  for (const Track& track : tracks_) {
    Value& saved = tracks.emplace_back();
    if (track.global.defined()) {
      saved = Value::Dict{
          {"global", track.global},
          {"outer", track.outer.named(outer_.rule.erased())},
          {"residual",
           Value(track.residual).per_rank(checkpoint::OnResize::kMean)},
          {"change", track.change},
          {"due", track.due}};
    }
  }
  return Value::Dict{{"step", steps()},
                     {"outer_rule", std::string(outer_.rule.name())},
                     {"parameters", std::move(tracks)}};
}

DiLoCoAverager::Track DiLoCoAverager::restored(const Value& saved,
                                               std::size_t index) const {
  Track track;
  if (saved.is_none()) {
    return track;
  }
  const auto global = saved.at("global").as<at::Tensor>();
  if (!global.defined()) {
    detail::refuse("the saved averager lacks the global weights of parameter ",
                   index);
  }
  const auto copy_of = [&](const char* name) {
    const auto tensor = saved.at(name).as<at::Tensor>();
    if (tensor.defined() && tensor.sizes() != global.sizes()) {
      detail::refuse("the saved '", name, "' of parameter ", index,
                     " has shape ", tensor.sizes(), ", but its weights have ",
                     global.sizes());
    }
    return tensor.defined() ? tensor.clone() : tensor;
  };
  track.global = global.clone();
  track.outer = detail::ParamState::restored(
      outer_, track.global, saved.at("outer").as<NamedTensors>(), index);
  track.residual = copy_of("residual");
  track.change = copy_of("change");
  track.due = saved.at("due").as<std::int64_t>();
  return track;
}

void DiLoCoAverager::load_state_dict(const Value& saved) {
  const c10::InferenceMode lasting_tensors(false);
  const c10::NoGradGuard no_grad;
  std::vector<Track> tracks;
  if (const Value* parameters = saved.find("parameters")) {
    const auto rule = saved.at("outer_rule").as<std::string>();
    if (rule != outer_.rule.name()) {
      detail::refuse("the saved outer rule is ", rule,
                     ", but the averager's is ", outer_.rule.name());
    }
    for (const Value& track : parameters->as<Value::List>()) {
      tracks.push_back(restored(track, tracks.size()));
    }
  }
  wait();
  set_steps(step_in(saved));
  tracks_ = std::move(tracks);
}

/// Refuses parameters that are not those tracked, and follows their device.
void DiLoCoAverager::fit_tracks(at::TensorList params) {
  if (params.size() < tracks_.size()) {
    detail::refuse("the averager has state for ", tracks_.size(),
                   " parameters, but was given ", params.size());
  }
  for (std::size_t i = 0; i < tracks_.size(); ++i) {
    Track& track = tracks_[i];
    if (!track.global.defined()) {
      continue;
    }
    if (track.global.sizes() != params[i].sizes()) {
      detail::refuse("parameter ", i, " has shape ", params[i].sizes(),
                     ", but the averager's copy has ", track.global.sizes());
    }
    const at::ScalarType dtype = at::toOpMathType(params[i].scalar_type());
    for (at::Tensor* kept : {&track.global, &track.residual, &track.change}) {
      if (kept->defined() && (kept->device() != params[i].device() ||
                              kept->scalar_type() != dtype)) {
        track.work.wait();
        *kept = kept->to(params[i].device(), dtype);
      }
    }
  }
  tracks_.resize(params.size());
}

}  // namespace costep
