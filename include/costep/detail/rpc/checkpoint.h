#pragma once

// What lets a reference be an entry of a checkpoint. Its owner writes and reads
// the value, so all need the checkpoint's directory under the same path.

#include "costep/detail/checkpoint/remote.h"
#include "costep/rpc/functions.h"
#include "costep/rpc/rref.h"

namespace costep::rpc {
namespace detail {

using StagedLoad = RRef<checkpoint::detail::Change>;

/// A RemoteModule need not be a torch::nn::Module, until it is saved.
template <class Held>
checkpoint::detail::PartPtr held_part(Held& held) {
  if constexpr (
      requires { held->parameters(true); } &&
      !requires { held->named_buffers(); }) {
    refuse(
        "a checkpoint needs a module with named_parameters() and "
        "named_buffers(); save its remote_parameters() instead");
  } else {
    return checkpoint::detail::part_of(held);
  }
}

/// Serves "NAME.save" and "NAME.load" for references to a `Held`.
template <class Held>
void add_checkpoint_methods(Functions& functions, const std::string& name) {
  functions.add(name + ".save",
                [](const RRef<Held>& self, const std::string& request) {
                  return checkpoint::detail::serve_save(
                      {held_part(self.local_value())}, request);
                });
  functions.add(name + ".load", [](Agent& agent, const RRef<Held>& self,
                                   const std::string& request) {
    return StagedLoad(agent, checkpoint::detail::serve_load(
                                 {held_part(self.local_value())}, request));
  });
}

/// The entry that calls those two.
checkpoint::detail::PartPtr owned_part(std::shared_ptr<Reference> reference,
                                       const std::string& name);

void add_checkpoint_builtins(Functions& functions);

}  // namespace detail

/// For checkpoint::Entry.
checkpoint::detail::PartPtr checkpoint_part(const RRef<at::Tensor>& tensor);

}  // namespace costep::rpc
