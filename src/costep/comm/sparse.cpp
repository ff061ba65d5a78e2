#include "costep/comm/sparse.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <c10/util/hash.h>

#include <numeric>

#include "costep/base/torch_private.h"
#include "costep/comm/operands.h"

namespace costep::detail {
namespace {

/// Every rank's rows, one after another. Rank r has counts[r] of them.
at::Tensor gather_rows(Backend& backend, Call& call, const at::Tensor& rows,
                       std::span<const std::int64_t> counts) {
  at::DimVector shape(rows.sizes());
  shape[0] = std::reduce(counts.begin(), counts.end());
  at::Tensor all = torch_private::empty_cpu(shape, rows.scalar_type());
  PieceList pieces;
  for (const at::Tensor& part :
       all.split_with_sizes({counts.data(), counts.size()})) {
    pieces.push_back(piece_of(part));
  }
  backend.all_gather(call, pieces, piece_of(rows));
  return all;
}

void reduce_entries(GroupState& group, const at::Tensor& tensor, ReduceOp op) {
  Operands operands(group, Op::kAllReduce, op);
  if (combine_of(op.kind) != kernels::Combine::kSum) {
    operands.refuse(
        "a sparse tensor can be summed or averaged, but not reduced with ",
        name_of(op.kind));
  }
  const at::AutoDispatchBelowADInplaceOrView untracked;
  if (group.is_rehearsal()) {
    // An earlier call may be replacing the tensor's values.
    operands.check(at::empty({0}, tensor.options().layout(at::kStrided)),
                   false);
    return;
  }
  operands.check(tensor._values(), false);
  operands.signature.direct = false;  // NCCL has no sparse tensors
  const at::Tensor own = tensor.cpu().coalesce();
  operands.signature.layout =
      c10::get_hash(own.sparse_dim(), own.sizes().vec());
  const at::Tensor own_indices = own._indices().t().contiguous();
  const at::Tensor own_values =
      (op.kind == ReduceOp::kPremulSum ? own._values().mul(op.factor)
                                       : own._values())
          .contiguous();

  at::Tensor indices;
  at::Tensor values;
  group.run(operands.signature, own_indices.nbytes() + own_values.nbytes(),
            [&](Backend& backend, Call& call) {
              const std::vector<std::int64_t> ones(group.size, 1);
              const at::Tensor counted = gather_rows(
                  backend, call, own_indices.new_full({1}, own._nnz()), ones);
              const std::span counts(counted.const_data_ptr<std::int64_t>(),
                                     group.size);
              call.agreed = true;
              indices = gather_rows(backend, call, own_indices, counts);
              values = gather_rows(backend, call, own_values, counts);
            });

  const at::Tensor sum = at::_sparse_coo_tensor_unsafe(
                             indices.t(), values, own.sizes(), own.options())
                             .coalesce();
  if (op.kind == ReduceOp::kAvg) {
    sum._values().div_(group.size);
  }
  tensor.copy_(sum.to(tensor.device()));
  note_write(tensor);
}

}  // namespace

void all_reduce_sparse(GroupState& group, const at::Tensor& tensor,
                       ReduceOp op) {
  group.in_turn([&] { reduce_entries(group, tensor, op); });
}

}  // namespace costep::detail
