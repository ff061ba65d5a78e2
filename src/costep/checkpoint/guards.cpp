#include "costep/checkpoint/guards.h"

#include <set>

#include "costep/base/digest.h"
#include "costep/optim/backward_watch.h"
#include "costep/optim/inspect.h"

namespace costep::checkpoint::detail {
namespace {

using costep::detail::listener_of;

/// By path and set of replicas, the digest of each weight of a wrapper.
Json describe_replicas(const Survey& survey) {
  std::set<std::shared_ptr<costep::detail::BackwardListener>> wrappers;
  for (const auto& [path, weight] : survey.weights) {
    wrappers.insert(listener_of(weight));
  }
  wrappers.erase(nullptr);
  Json::Array described;
  for (const auto& [path, weight] : survey.weights) {
    for (const auto& wrapper : wrappers) {
      if (const std::int64_t set = wrapper->replica_set(weight);
          set != 0 && !survey.policies.contains(path)) {
        const auto digest =
            costep::detail::digest_of(weight.detach().contiguous());
        described.emplace_back(Json::Array{path, set, std::to_string(digest)});
      }
    }
  }
  return described;
}

}  // namespace

void require_alike_replicas(const Survey& survey, const Communicator& comm) {
  if (comm.size() == 1) {
    return;
  }
  std::string own;
  comm.together([&] { own = describe_replicas(survey).dump(); });
  const std::vector<std::string> all = comm.gather(std::move(own));
  comm.together([&] {
    std::map<std::pair<std::string, std::int64_t>, std::pair<Json, int>> first;
    for (int rank = 0; rank < std::ssize(all); ++rank) {
      const Json weights = Json::parse(all[rank]);
      for (const Json& weight : weights.array()) {
        const Json::Array& facts = weight.array();
        const auto& [digest, holder] =
            first
                .try_emplace({facts[0].text(), facts[1].count()}, facts[2],
                             rank)
                .first->second;
        if (digest != facts[2]) {
          refuse(
              costep::detail::replicas_differ(facts[0].text(), holder, rank));
        }
      }
    }
  });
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
