#include "costep/rpc/core/builtins.h"

#include "costep/detail/rpc/checkpoint.h"
#include "costep/rpc/autograd/backward.h"
#include "costep/rpc/core/core.h"
#include "costep/rpc/optim/owned_optimizer.h"

namespace costep::rpc::detail {
namespace {

// Holds no thread while the value is being made.
void serve_fetch(Agent&, Unpacker& in,
                 const std::shared_ptr<Responder>& responder) {
  const auto reference = in.reference();
  const bool for_python = in.boolean();
  reference->ready().on_done([=](Outcome&) {
    try {
      // The value may be a parameter, and no step may tear the copy.
      const WeightsLock::Reading reading(reference->core().weights().lock(),
                                         id_of_current_context().value_or(0));
      Message copy;
      Packer out(copy);
      reference->local_value().pack(out, for_python);
      responder->send(std::move(copy));
    } catch (...) {
      responder->fail(std::current_exception());
    }
  });
}

}  // namespace

void add_builtins(Functions& functions) {
  Registry::of(functions).add(std::string(kFetch), serve_fetch);
  add_backward_builtins(functions);
  add_optimizer_builtins(functions);
  add_checkpoint_builtins(functions);
}

}  // namespace costep::rpc::detail
