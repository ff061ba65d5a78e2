#include "costep/rpc/autograd/backward.h"

#include <ATen/ops/ones_like.h>

#include "costep/base/torch_private.h"
#include "costep/rpc/autograd/context.h"
#include "costep/rpc/autograd/pass.h"
#include "costep/rpc/core/core.h"
#include "costep/rpc/core/scope.h"
#include "costep/rpc/rref.h"

namespace costep::rpc::detail {
namespace {

constexpr const char* kExpect = "costep::backward_expect";
constexpr const char* kFeed = "costep::backward_feed";
constexpr const char* kLead = "costep::backward_lead";
constexpr const char* kFromRoot = "costep::backward_from_root";

using Outcomes = std::vector<std::shared_ptr<Outcome>>;
using Sends = std::map<int, std::vector<uint64_t>>;

/// What every request of a pass carries.
struct Ticket {
  uint64_t context;
  uint64_t pass;
  bool retain_graph;

  auto fields() { return std::tie(context, pass, retain_graph); }
};

/// Done when all of `outcomes` are; fails with the first error among them.
std::shared_ptr<Outcome> all_of(Core& core, Outcomes outcomes) {
  if (outcomes.size() == 1) {
    return outcomes[0];
  }
  auto all = std::make_shared<Outcome>(core.shared_from_this());
  struct Tally {
    Outcomes outcomes;
    std::atomic<size_t> pending;
  };
  const size_t count = outcomes.size();
  const auto tally = std::make_shared<Tally>(std::move(outcomes), count + 1);
  const auto count_one = [all, tally](Outcome&) {
    if (--tally->pending == 0) {
      for (const auto& outcome : tally->outcomes) {
        if (const auto error = outcome->error()) {
          all->fail(error);
        }
      }
      all->succeed({});
    }
  };
  for (const auto& outcome : tally->outcomes) {
    outcome->on_done(count_one);
  }
  count_one(*all);
  return all;
}

/// This worker's steps in one pass.
class Participant {
 public:
  Participant(Core& core, Ticket ticket)
      : core_(core),
        ticket_(ticket),
        context_(core.contexts().get(ticket.context)),
        pass_(context_->pass(ticket.pass)) {}

  Future<void> expect(const std::vector<uint64_t>& sends) {
    return spread(pass_->expect(context_->sends(sends)));
  }

  Future<void> feed(Parcel parcel) {
    return run(context_->sends(parcel.sends), std::move(parcel.gradients));
  }

  void lead(Parcel parcel) {
    lead(context_->sends(parcel.sends), std::move(parcel.gradients),
         parcel.sends.size());
  }

  /// `fed` of `edges` are this worker's sends.
  void lead(const Pass::Edges& edges, std::vector<at::Tensor> gradients,
            size_t fed) {
    const Sends sends = pass_->expect(edges);
    if (sends.size() != 1 || context_->send_count() != fed) {
      spread(sends).wait();
      run(edges, std::move(gradients)).wait();
      return;
    }
    Parcel whole;
    std::shared_ptr<Outcome> rest;
    run_here(edges, std::move(gradients), [&](int worker, Parcel parcel) {
      std::ranges::move(parcel.sends, std::back_inserter(whole.sends));
      std::ranges::move(parcel.gradients, std::back_inserter(whole.gradients));
      if (whole.sends.size() == sends.at(worker).size()) {
        rest = request(worker, kLead, whole);
      }
    });
    rest->get();
  }

 private:
  template <class Argument>
  std::shared_ptr<Outcome> request(int worker, const char* function,
                                   const Argument& argument) {
    return core_.calls().start(worker, pack_all(function, ticket_, argument));
  }

  Future<void> spread(const Sends& sends) {
    Outcomes outcomes;
    for (const auto& [worker, ids] : sends) {
      outcomes.push_back(request(worker, kExpect, ids));
    }
    return Future<void>(all_of(core_, std::move(outcomes)));
  }

  // An error here waits for the requests already made, like any other.
  Future<void> run(const Pass::Edges& edges,
                   std::vector<at::Tensor> gradients) {
    Outcomes outcomes;
    try {
      run_here(edges, std::move(gradients),
               [&](int worker, const Parcel& parcel) {
                 outcomes.push_back(request(worker, kFeed, parcel));
               });
    } catch (...) {
      outcomes.insert(outcomes.begin(), std::make_shared<Outcome>());
      outcomes[0]->fail(std::current_exception());
    }
    return Future<void>(all_of(core_, std::move(outcomes)));
  }

  void run_here(const Pass::Edges& edges, std::vector<at::Tensor> gradients,
                const Pass::Deliver& deliver) {
    if (pass_->run(edges, std::move(gradients), ticket_.retain_graph,
                   deliver)) {
      context_->end_pass(ticket_.pass);
      pass_->tell_listeners();
    }
  }

  Core& core_;
  const Ticket ticket_;
  const std::shared_ptr<Context> context_;
  const std::shared_ptr<Pass> pass_;
};

void check_root(const at::Tensor& root, size_t index) {
  if (!root.defined() || !root.requires_grad()) {
    refuse("root ", index, " of backward does not require grad; was it made ",
           "inside the context, with gradients enabled?");
  }
  if (root.numel() != 1 || root.is_complex()) {
    refuse("root ", index, " of backward must be one real number, but is ",
           root.scalar_type(), " of shape ", root.sizes());
  }
}

}  // namespace

void backward(Core& core, uint64_t context_id,
              const std::vector<at::Tensor>& roots, bool retain_graph) {
  core.contexts().get(context_id);
  if (roots.empty()) {
    refuse("backward needs at least one root");
  }
  Pass::Edges edges;
  std::vector<at::Tensor> ones;
  for (const at::Tensor& root : roots) {
    check_root(root, edges.size());
    edges.push_back(torch_private::gradient_edge(root));
    ones.push_back(at::ones_like(root));
  }
  // The pass names its context; this thread's own plays no part.
  const EnterScope scope({.depth = Scope::current().depth});
  Participant(core, {context_id, core.new_id(), retain_graph})
      .lead(edges, std::move(ones), /*fed=*/0);
}

void backward_on_owner(uint64_t context_id,
                       const std::shared_ptr<Reference>& root,
                       bool retain_graph) {
  Core& core = root->core();
  // The call is made in the context, in case the owner is new to it.
  const EnterScope scope({.depth = Scope::current().depth,
                          .context = core.contexts().get(context_id)});
  RRef<at::Tensor>(root).rpc_sync(kFromRoot, context_id, retain_graph);
}

autograd::Gradients gradients_of(Core& core, uint64_t context_id) {
  return core.contexts().get(context_id)->gradients();
}

std::vector<at::Tensor> gradients_of(Core& core, uint64_t context_id,
                                     const std::vector<at::Tensor>& leaves) {
  const auto context = core.contexts().find(context_id);
  return context ? context->gradients(leaves)
                 : std::vector<at::Tensor>(leaves.size());
}

void drop_gradients(Core& core, uint64_t context_id,
                    const std::vector<at::Tensor>& leaves) {
  if (const auto context = core.contexts().find(context_id)) {
    context->drop_gradients(leaves);
  }
}

std::optional<uint64_t> id_of_current_context() {
  const auto& context = Scope::context_of_thread();
  return context ? std::optional(context->id()) : std::nullopt;
}

void add_backward_builtins(Functions& functions) {
  functions.add(kExpect, [](Agent& agent, Ticket ticket,
                            const std::vector<uint64_t>& sends) {
    return Participant(core_of(agent), ticket).expect(sends);
  });
  functions.add(kFeed, [](Agent& agent, Ticket ticket, Parcel parcel) {
    return Participant(core_of(agent), ticket).feed(std::move(parcel));
  });
  functions.add(kLead, [](Agent& agent, Ticket ticket, Parcel parcel) {
    Participant(core_of(agent), ticket).lead(std::move(parcel));
  });
  functions.add(kFromRoot, [](Agent& agent, const RRef<at::Tensor>& root,
                              uint64_t context_id, bool retain_graph) {
    backward(core_of(agent), context_id, {root.local_value()}, retain_graph);
  });
}

}  // namespace costep::rpc::detail
