#pragma once

// The protocol of a backward pass, in two phases. A worker answers a request of
// either phase once the requests that it led to are answered, so the caller
// learns of the end of a phase, and of any error.
//
// 1. `expect` walks the graph from the roots, across workers, and counts each
//    node's inputs. What the walk misses is unused, and no one waits for it.
// 2. `feed` carries gradients, and each worker runs what they make ready.
//
// The worker that runs both phases *leads*. If its graph goes on at one worker
// only, and it has sent nothing that the pass could come back by, it needs no
// walk elsewhere: it finishes its part and hands the lead on with the
// gradients.

#include <memory>
#include <vector>

#include "costep/detail/rpc/reference.h"
#include "costep/rpc/functions.h"
#include "costep/rpc/gradients.h"

namespace costep::rpc::detail {

void backward(Core& core, uint64_t context_id,
              const std::vector<at::Tensor>& roots, bool retain_graph);

void backward_on_owner(uint64_t context_id,
                       const std::shared_ptr<Reference>& root,
                       bool retain_graph);

autograd::Gradients gradients_of(Core& core, uint64_t context_id);

/// A gradient, or an undefined tensor, for each leaf. These two take a context
/// that has never been here for one without gradients.
std::vector<at::Tensor> gradients_of(Core& core, uint64_t context_id,
                                     const std::vector<at::Tensor>& leaves);
void drop_gradients(Core& core, uint64_t context_id,
                    const std::vector<at::Tensor>& leaves);

std::optional<uint64_t> id_of_current_context();

void add_backward_builtins(Functions& functions);

}  // namespace costep::rpc::detail
