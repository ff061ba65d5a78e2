#include "costep/rpc/optim/owners.h"

#include <cmath>
#include <map>

#include "costep/checkpoint/io/reader.h"
#include "costep/checkpoint/io/writer.h"
#include "costep/rpc/core/core.h"
#include "costep/rpc/core/scope.h"

namespace costep::rpc::detail {
namespace {

// The calls name their context, and must not carry gradients.
EnterScope outside_any_context() {
  return EnterScope({.depth = Scope::current().depth, .grad_enabled = false});
}

// The error has the class of the first failure, and the text of all.
template <class Result>
void wait_for_each(const char* action,
                   const std::vector<Future<Result>>& futures) {
  std::optional<Failure> first;
  std::string text;
  int failures = 0;
  for (const Future<Result>& future : futures) {
    try {
      future.wait();
    } catch (const RemoteError& error) {
      if (failures++ == 0) {
        first = error.failure();
      }
      text += c10::str("\n- on worker '", error.failure().worker,
                       "': ", error.failure().message);
    } catch (const CommError& error) {
      ++failures;
      text += c10::str("\n- ", error.what());
    }
  }
  if (failures > 0) {
    text = c10::str("DistributedOptimizer: ", action, " failed on ", failures,
                    " of ", futures.size(), " owners:", text);
    if (!first) {
      throw CommError(text);
    }
    first->message = text;
    throw RemoteError(*first);
  }
}

bool clips(const GroupSettings& group) {
  return group.options.contains("max_grad_norm");
}

}  // namespace

Owners::Owners(Blueprint blueprint) {
  struct Share {
    Blueprint blueprint;
    std::vector<size_t> positions;
  };
  std::map<int, Share> shares;
  Core* core = nullptr;
  for (size_t group = 0; group < blueprint.params.size(); ++group) {
    for (const RRef<at::Tensor>& param : blueprint.params[group]) {
      core = &param.reference()->core();
      auto& [part, positions] = shares[param.owner().id];
      part.params.resize(blueprint.params.size());
      part.params[group].push_back(param);
      if (!blueprint.states.empty()) {
        part.states.push_back(std::move(blueprint.states.at(size_)));
      }
      positions.push_back(size_++);
    }
  }
  if (core == nullptr) {
    refuse("DistributedOptimizer got an empty parameter list");
  }

  const auto scope = outside_any_context();
  const bool is_python = blueprint.settings.at(0).rule.empty();
  std::vector<Future<std::pair<OwnedRef, std::string>>> made;
  for (auto& [owner, share] : shares) {
    share.blueprint.settings = blueprint.settings;
    share.blueprint.hogwild = blueprint.hogwild;
    made.emplace_back(core->calls().start(
        owner, pack_all(is_python ? kMakePythonOptimizer : kMakeOptimizer,
                        share.blueprint)));
  }
  wait_for_each(blueprint.states.empty() ? "construction" : "loading", made);
  for (auto& [owner, share] : shares) {
    auto [optimizer, defaults] = made[owners_.size()].wait();
    owners_.push_back({std::move(optimizer), std::move(share.positions)});
    defaults_ = std::move(defaults);
  }
}

template <class Result, class... Args>
std::vector<Future<Result>> Owners::on_each(const char* action,
                                            const char* function,
                                            const Args&... args) const {
  const auto scope = outside_any_context();
  std::vector<Future<Result>> futures;
  futures.reserve(owners_.size());
  for (const Owner& owner : owners_) {
    futures.push_back(owner.optimizer.rpc_async<Result>(function, args...));
  }
  wait_for_each(action, futures);
  return futures;
}

StepResult Owners::step(uint64_t context_id, const Settings& settings) const {
  // The context lives, here and so everywhere, until the step is done.
  const auto context = core().contexts().get(context_id);
  std::optional<double> norm;
  if (std::ranges::any_of(settings, clips)) {
    double squares = 0;
    for (const auto& future : on_each<double>("the gradient norm", kSquaredNorm,
                                              context_id, settings)) {
      squares += future.wait();
    }
    norm = std::sqrt(squares);
  }
  const WeightsLock::Pause pause;
  const auto stepped = on_each<bool>("step", kStep, context_id, settings, norm);
  return {.skipped = std::ranges::none_of(stepped, &Future<bool>::wait),
          .grad_norm = norm};
}

void Owners::zero_grad(uint64_t context_id) const {
  core().contexts().get(context_id);
  on_each<void>("zero_grad", kZeroGrad, context_id);
}

std::vector<NamedTensors> Owners::state() const {
  const auto parts = on_each<std::vector<NamedTensors>>("state_dict", kState);
  std::vector<NamedTensors> states(size_);
  for (size_t i = 0; i < parts.size(); ++i) {
    std::vector<NamedTensors> part = parts[i].wait();
    for (size_t k = 0; k < part.size(); ++k) {
      states[owners_[i].positions.at(k)] = std::move(part[k]);
    }
  }
  return states;
}

Owners::Nodes Owners::save(const std::string& path,
                           checkpoint::detail::Writer& writer) const {
  const auto scope = outside_any_context();
  std::vector<Future<std::string>> replies;
  for (const Owner& owner : owners_) {
    Nodes paths;
    for (const size_t position : owner.positions) {
      paths.emplace_back(c10::str(path, ".", position));
    }
    replies.push_back(owner.optimizer.rpc_async<std::string>(
        kSaveState, writer.delegate(std::move(paths))));
  }
  wait_for_each("saving", replies);
  Nodes states(size_);
  for (size_t i = 0; i < owners_.size(); ++i) {
    Nodes part = writer.adopt(replies[i].wait());
    for (size_t k = 0; k < part.size(); ++k) {
      states[owners_[i].positions.at(k)] = std::move(part[k]);
    }
  }
  return states;
}

void Owners::load(const Nodes& states,
                  const checkpoint::detail::Reader& reader) const {
  const auto scope = outside_any_context();
  std::vector<Future<void>> replies;
  for (const Owner& owner : owners_) {
    Nodes part;
    for (const size_t position : owner.positions) {
      part.push_back(states.at(position));
    }
    replies.push_back(owner.optimizer.rpc_async(
        kLoadState, reader.delegate(std::move(part))));
  }
  wait_for_each("loading", replies);
}

}  // namespace costep::rpc::detail
