#include "costep/checkpoint/guards.h"

#include <set>

#include "costep/optim/backward_watch.h"
#include "costep/optim/inspect.h"

namespace costep::checkpoint::detail {

using costep::detail::listener_of;

std::vector<ReplicatedWeight> replicated_weights(const Survey& survey,
                                                 Writer& writer) {
  std::set<std::shared_ptr<costep::detail::BackwardListener>> wrappers;
  for (const auto& [path, weight] : survey.weights) {
    wrappers.insert(listener_of(weight));
  }
  wrappers.erase(nullptr);
  std::vector<ReplicatedWeight> found;
  for (const auto& [path, weight] : survey.weights) {
    for (const auto& wrapper : wrappers) {
      if (const std::int64_t set = wrapper->replica_set(weight);
          set != 0 && !survey.policies.contains(path)) {
        found.push_back({path, set, writer.key_of(weight, path)});
      }
    }
  }
  return found;
}

Json describe_replicas(const std::vector<ReplicatedWeight>& weights,
                       Writer& writer) {
  Json::Array described;
  for (const auto& [path, set, key] : weights) {
    described.emplace_back(Json::Array{path, set, writer.checksum_of(key)});
  }
  return described;
}

void require_alike_replicas(const std::vector<Json>& by_rank) {
  std::map<std::pair<std::string, std::int64_t>, std::pair<Json, int>> first;
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    for (const Json& weight : by_rank[rank].array()) {
      const Json::Array& facts = weight.array();
      const auto& [checksum, holder] =
          first.try_emplace({facts[0].text(), facts[1].count()}, facts[2], rank)
              .first->second;
      if (checksum != facts[2]) {
        refuse(costep::detail::replicas_differ(facts[0].text(), holder, rank));
      }
    }
  }
}

void refuse_waiting_gradients(const std::vector<at::Tensor>& params,
                              bool are_new) {
  bool waiting = false;
  for (const at::Tensor& param : params) {
    if (!param.defined() || !param.grad().defined()) {
      continue;
    }
    const auto listener = listener_of(param);
    if (!are_new && !(listener && listener->has_unused_gradients())) {
      continue;
    }
    const at::Tensor& grad = param.grad();
    if (costep::detail::is_seal(grad)) {
      waiting = true;
      continue;
    }
    const at::Tensor values = grad.is_sparse() ? grad._values() : grad.detach();
    if (!values.isfinite().all().is_nonzero()) {
      return;  // their step has been skipped
    }
    waiting |= values.any().is_nonzero();
  }
  if (waiting) {
    refuse(
        "the optimizer has gradients that no step has used, and a checkpoint "
        "holds none, so the update after a resume would lack them; save after "
        "step(), or call zero_grad() first");
  }
}

}  // namespace costep::checkpoint::detail
