// Group's collectives on lists: the tensors of each dtype and device are packed
// into one.

#include <c10/util/hash.h>

#include <map>

#include "costep/comm/group.h"
#include "costep/comm/group_state.h"
#include "costep/comm/operands.h"

namespace costep {
namespace {

using detail::Backend;
using detail::Call;
using detail::GroupState;
using detail::Op;
using detail::Operands;
using detail::Piece;
using detail::PieceList;

/// The tensors of one dtype and device. Each input and output has one or more
/// equal parts, and is packed so that all first parts come first.
struct Batch {
  Operands operands;
  PieceList inputs;
  PieceList outputs;
};

using Batches = std::map<std::pair<at::ScalarType, c10::DeviceType>, Batch>;

/// Calls `visit(part, place)` for each part and its place in `packed`.
void for_parts(const PieceList& pieces, int parts, const Piece& packed,
               const auto& visit) {
  std::int64_t offset = 0;
  for (int part = 0; part < parts; ++part) {
    for (const Piece& piece : pieces) {
      const std::int64_t bytes = piece.bytes / parts;
      visit(piece.window(part * bytes, bytes), packed.window(offset, bytes));
      offset += bytes;
    }
  }
}

struct Plan {
  Op op;
  ReduceOp reduce;
  int root = -1;
  int input_parts = 1;
  int output_parts = 1;
};

/// Checks every tensor before any is sent. Either list may be empty.
Batches make_batches(GroupState& group, const Plan& plan,
                     at::TensorList outputs, at::TensorList inputs) {
  Operands blank(group, plan.op, plan.reduce);
  if (plan.op == Op::kBroadcast) {
    blank.set_root(plan.root);
  } else if (outputs.size() != inputs.size()) {
    blank.refuse("got ", inputs.size(), " inputs but ", outputs.size(),
                 " outputs");
  }
  Batches batches;
  std::uint64_t layout = 0;
  for (std::size_t i = 0; i < std::max(inputs.size(), outputs.size()); ++i) {
    const at::Tensor& first = inputs.empty() ? outputs[i] : inputs[i];
    const at::ScalarType dtype =
        first.defined() ? first.scalar_type() : at::kByte;
    const c10::DeviceType device =
        first.defined() ? first.device().type() : at::kCPU;
    Batch& batch =
        batches.try_emplace({dtype, device}, Batch{blank}).first->second;
    Operands& operands = batch.operands;
    if (!inputs.empty()) {
      batch.inputs.push_back(operands.input(inputs[i]));
    }
    if (!outputs.empty()) {
      batch.outputs.push_back(operands.output(outputs[i]));
    }
    if (plan.op != Op::kBroadcast &&
        inputs[i].numel() * plan.output_parts !=
            outputs[i].numel() * plan.input_parts) {
      operands.refuse("input ", i, " has ", inputs[i].numel(),
                      " elements and its output ", outputs[i].numel(),
                      ", which does not fit ", group.size, " ranks");
    }
    layout = c10::get_hash(layout, dtype, first.numel());
  }
  for (auto& entry : batches) {
    entry.second.operands.signature.layout = layout;
  }
  return batches;
}

void coalesce(GroupState& group, const Plan& plan, at::TensorList outputs,
              at::TensorList inputs, const auto& primitive) {
  group.in_turn([&] {
    Batches batches = make_batches(group, plan, outputs, inputs);
    if (group.is_rehearsal()) {
      return;
    }
    for (auto& entry : batches) {
      Batch& batch = entry.second;
      const c10::Device device = batch.operands.device();
      const at::Tensor sent =
          detail::scratch(detail::total_bytes(batch.inputs), device);
      const std::int64_t output_bytes = detail::total_bytes(batch.outputs);
      const at::Tensor received =
          output_bytes == sent.numel() || batch.outputs.empty()
              ? sent
              : detail::scratch(output_bytes, device);
      const Piece input = detail::piece_of(sent);
      const Piece output = detail::piece_of(received);
      for_parts(batch.inputs, plan.input_parts, input,
                [](const Piece& part, const Piece& place) {
                  copy_into(place, part);
                });
      group.run(
          batch.operands.signature, input.bytes,
          [&](Backend& backend, Call& call) {
            primitive(backend, call, output, input);
          },
          device);
      for_parts(batch.outputs, plan.output_parts, output,
                [](const Piece& part, const Piece& place) {
                  copy_into(part, place);
                });
      batch.operands.finish();
    }
  });
}

}  // namespace

void Group::broadcast_coalesced(at::TensorList tensors, int root) const {
  const at::TensorList none;
  const bool sends = rank() == root;
  coalesce(state(), {.op = Op::kBroadcast, .root = root},
           sends ? none : tensors, sends ? tensors : none,
           [&](Backend& backend, Call& call, const Piece& data, const Piece&) {
             backend.broadcast(call, data, root);
           });
}

void Group::all_reduce_coalesced(at::TensorList tensors, ReduceOp op) const {
  coalesce(state(), {Op::kAllReduce, op}, tensors, tensors,
           [](Backend& backend, Call& call, const Piece& data, const Piece&) {
             backend.all_reduce(call, data);
           });
}

void Group::all_gather_single_coalesced(at::TensorList outputs,
                                        at::TensorList inputs) const {
  coalesce(state(), {.op = Op::kAllGather, .output_parts = size()}, outputs,
           inputs,
           [&](Backend& backend, Call& call, const Piece& output,
               const Piece& input) {
             backend.all_gather(call, cut_evenly(output, size()), input);
           });
}

void Group::reduce_scatter_single_coalesced(at::TensorList outputs,
                                            at::TensorList inputs,
                                            ReduceOp op) const {
  coalesce(state(),
           {.op = Op::kReduceScatter, .reduce = op, .input_parts = size()},
           outputs, inputs,
           [&](Backend& backend, Call& call, const Piece& output,
               const Piece& input) {
             backend.reduce_scatter(call, output, cut_evenly(input, size()));
           });
}

}  // namespace costep
