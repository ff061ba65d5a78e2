#include "costep/parallel/join/joiner.h"

#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>
#include <c10/util/ScopeExit.h>

#include "costep/parallel/agreement.h"
#include "costep/parallel/broadcast.h"

namespace costep::detail {
namespace {

// What a rank says in place of an event's number.
constexpr std::int64_t kNotEnrolled = -1;
constexpr std::int64_t kIdle = -2;

/// Enough of a gradient for another rank to make room for it.
struct Outline {
  std::int64_t defined = 0;
  std::int64_t sparse_dim = 0;
  std::int64_t rows = 0;
};

at::Tensor room_for(const Outline& outline, const at::Tensor& param) {
  if (outline.sparse_dim == 0) {
    return outline.defined != 0 ? at::empty_like(param.detach()) : at::Tensor();
  }
  std::vector<std::int64_t> sizes =
      param.sizes().slice(outline.sparse_dim - 1).vec();
  sizes.front() = outline.rows;
  return at::_sparse_coo_tensor_unsafe(
      at::empty({outline.sparse_dim, outline.rows},
                param.options().dtype(at::kLong)),
      at::empty(sizes, param.options()), param.sizes(),
      param.options().layout(at::kSparse));
}

}  // namespace

void Joiner::enrol(const void* key, const char* name, std::weak_ptr<void> owner,
                   std::function<void()> repeat) {
  events_.push_back({key, name, std::move(owner), std::move(repeat)});
}

void Joiner::withdraw(const void* key) {
  if (has(key)) {
    events_[find(key)] = {nullptr, "step()"};
  }
}

std::int64_t Joiner::find(const void* key) const {
  const auto found = std::ranges::find_if(events_, [&](const Event& event) {
    return event.key == key && !event.owner.expired();
  });
  return found == events_.end() ? kNotEnrolled : found - events_.begin();
}

Quorum Joiner::announce(const void* key) {
  if (repeating_ || !options.enabled) {
    return repeating_.value_or(Quorum());
  }
  if (options.notify) {
    options.notify();
  }
  std::int64_t event = find(key);
  return exchange(event);
}

bool Joiner::follow() {
  std::int64_t event = kIdle;
  const auto end = c10::make_scope_exit([&] { repeating_.reset(); });
  repeating_ = exchange(event);
  if (event != kIdle) {
    const auto alive = events_.at(event).owner.lock();
    TORCH_CHECK(alive, "an idle rank has dropped an optimizer that others use");
    events_[event].repeat();
  }
  return event != kIdle;
}

/// Replaces `event` with the one that the ranks with inputs have announced.
Quorum Joiner::exchange(std::int64_t& event) const {
  const auto name = [&](std::size_t each) {
    return each < events_.size() ? events_[each].name : "another step()";
  };
  Quorum quorum{.here = event != kIdle};
  const std::vector<std::int64_t> events = gather_numbers(channel_, event);
  int busy = 0;
  for (int rank = 0; rank < channel_.size(); ++rank) {
    if (events[rank] == kIdle) {
      continue;
    }
    if (busy++ > 0 && events[rank] != event) {
      const std::string reason = c10::str(
          "the ranks are out of step: rank ", quorum.root, " calls ",
          name(event), ", but rank ", rank, " calls ", name(events[rank]));
      channel_.abort(reason);
      throw CommError(reason);
    }
    event = events[rank];
    quorum.root = rank;
  }
  quorum.full = busy == channel_.size();
  if (!quorum.full && event == kNotEnrolled) {
    refuse(
        "a rank has run out of inputs, and cannot take part in the step of "
        "this ZeroRedundancyOptimizer; name it in Join([model, zero]), or in "
        "C++ give it one of costep's rules and name it in "
        "JoinOptions::optimizers");
  }
  if (!options.divide_by_initial_world_size && busy > 0) {
    quorum.weight = static_cast<double>(channel_.size()) / busy;
  }
  return quorum;
}

void share_weights(const Group& channel, const Quorum& quorum,
                   at::TensorList params) {
  if (quorum.full) {
    return;
  }
  std::vector<at::Tensor> aliases;  // of which autograd takes no notice
  for (const at::Tensor& param : params) {
    aliases.push_back(param.variable_data());
  }
  broadcast_all(channel, aliases, quorum.root);
}

void share_gradients(const Group& channel, const Quorum& quorum,
                     at::TensorList params) {
  if (quorum.full) {
    return;
  }
  share_weights(channel, quorum, params);
  std::vector<Outline> outlines(params.size());
  for (std::size_t i = 0; i < params.size(); ++i) {
    if (const at::Tensor& grad = params[i].grad(); grad.defined()) {
      outlines[i] = grad.is_sparse()
                        ? Outline{1, grad.sparse_dim(), grad._nnz()}
                        : Outline{1};
    }
  }
  channel.broadcast(
      at::from_blob(outlines.data(), {std::ssize(outlines), 3}, at::kLong),
      quorum.root);
  std::vector<at::Tensor> tensors;
  for (std::size_t i = 0; i < params.size(); ++i) {
    const at::Tensor grad = channel.rank() == quorum.root
                                ? params[i].grad()
                                : room_for(outlines[i], params[i]);
    if (!quorum.here) {
      params[i].mutable_grad() = grad;
    }
    if (outlines[i].sparse_dim > 0) {
      tensors.insert(tensors.end(), {grad._indices(), grad._values()});
    } else if (grad.defined()) {
      tensors.push_back(grad);
    }
  }
  broadcast_all(channel, tensors, quorum.root);
}

}  // namespace costep::detail
