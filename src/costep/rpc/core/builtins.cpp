#include "costep/rpc/core/builtins.h"

#include "costep/rpc/functions.h"
#include "costep/rpc/reference.h"

namespace costep::rpc::detail {
namespace {

// Holds no thread while the value is being made.
void serve_fetch(Agent&, Unpacker& in,
                 const std::shared_ptr<Responder>& responder) {
  const auto reference = in.reference();
  const bool for_python = in.boolean();
  reference->ready().on_done([=](Outcome&) {
    try {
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
  functions.add_handler(std::string(kFetch), serve_fetch);
}

}  // namespace costep::rpc::detail
