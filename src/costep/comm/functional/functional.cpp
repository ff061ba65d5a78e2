// The differentiable collectives that reduce or replicate. Each is a linear map
// whose adjoint is another of them.

#include "costep/comm/functional.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/zeros_like.h>

#include <numeric>

#include "costep/comm/functional/linear_map.h"
#include "costep/comm/functional/shapes.h"
#include "costep/comm/group_state.h"

namespace costep::functional {
namespace {

using detail::apply_linear;
using detail::is_tracked;
using Counts = std::vector<std::int64_t>;

at::Tensor dense_copy(const at::Tensor& x) {
  return x.is_sparse() ? x.clone() : x.clone(at::MemoryFormat::Contiguous);
}

bool is_linear(ReduceOp op) {
  return detail::combine_of(op.kind) == kernels::Combine::kSum;
}

/// Whether a gradient of `x` would have to go through a product or an extreme.
bool needs_operands(const at::Tensor& x, ReduceOp op) {
  return !is_linear(op) && is_tracked(x);
}

/// Reduces tensors that have been collected, so that autograd knows how.
at::Tensor fold(const at::Tensor& stacked, ReduceOp op) {
  if (op.kind == ReduceOp::kProduct) {
    return stacked.prod(0);
  }
  if (op.kind != ReduceOp::kMin && op.kind != ReduceOp::kMax) {
    detail::refuse("the operation ", detail::name_of(op.kind),
                   " is not defined for ", stacked.scalar_type());
  }
  return op.kind == ReduceOp::kMin ? stacked.amin(0) : stacked.amax(0);
}

/// A gradient times this rank's weight in a linear reduction.
at::Tensor weighted(const at::Tensor& grad, ReduceOp op, const Group& group) {
  if (op.kind == ReduceOp::kAvg) {
    return grad.div(group.size());
  }
  return op.kind == ReduceOp::kPremulSum ? grad.mul(op.factor) : grad;
}

bool on_any_rank(bool flag, const Group& group) {
  const at::Tensor vote = at::empty({1}, at::kInt);
  *vote.data_ptr<int>() = flag ? 1 : 0;
  group.all_reduce(vote);
  return *vote.data_ptr<int>() > 0;
}

/// The result of `compute`, for which all ranks must give the same `shape`.
at::Tensor agreeing_on(at::IntArrayRef shape, const Group& group,
                       const auto& compute) {
  at::Tensor result;
  detail::state_of(group).with_shape(shape, [&] { result = compute(); });
  return result;
}

/// apply_linear, for a collective on tensors of one shape.
at::Tensor apply_alike(const at::Tensor& x, bool forced, const Group& group,
                       const detail::TensorMap& map,
                       detail::TensorMap adjoint) {
  return agreeing_on(x.sizes(), group, [&] {
    return apply_linear(x, forced, map, std::move(adjoint));
  });
}

/// Hands each rank its copy of a value that all ranks hold.
at::Tensor replicate(const at::Tensor& x, const Group& group) {
  return apply_linear(x, false, dense_copy, [group](const at::Tensor& grad) {
    return all_reduce(grad, ReduceOp::kSum, group, Loss::kReplicated);
  });
}

at::Tensor reduce_scatter_flat(const at::Tensor& x, ReduceOp op,
                               const Counts& counts, const Group& group,
                               bool forced = false);

/// Joins vectors, of which rank r's has counts[r] elements.
at::Tensor all_gather_flat(const at::Tensor& x, const Counts& counts,
                           const Group& group, bool forced = false) {
  const auto map = [&](const at::Tensor& own) {
    at::Tensor all = own.new_empty({std::reduce(counts.begin(), counts.end())});
    group.all_gather(all.split_with_sizes(counts), own);
    return all;
  };
  return apply_linear(x, forced, map, [counts, group](const at::Tensor& grad) {
    return reduce_scatter_flat(grad, ReduceOp::kSum, counts, group);
  });
}

at::Tensor reduce_scatter_flat(const at::Tensor& x, ReduceOp op,
                               const Counts& counts, const Group& group,
                               bool forced) {
  if (needs_operands(x, op)) {
    const std::int64_t own = counts[group.rank()];
    return fold(all_to_all_single(x, Counts(group.size(), own), counts, group)
                    .view({group.size(), own}),
                op);
  }
  const auto map = [&](const at::Tensor& all) {
    at::Tensor own = all.new_empty({counts[group.rank()]});
    group.reduce_scatter(own, all.split_with_sizes(counts), op);
    return own;
  };
  return apply_linear(
      x, forced, map, [op, counts, group](const at::Tensor& grad) {
        return weighted(all_gather_flat(grad, counts, group), op, group);
      });
}

}  // namespace

at::Tensor all_reduce(const at::Tensor& x, ReduceOp op, const Group& group,
                      Loss loss) {
  if (needs_operands(x, op)) {
    if (loss == Loss::kPerRank) {
      return fold(all_gather_single(x.unsqueeze(0), 0, group), op);
    }
    // Gathers by summing, which has the replicated convention.
    std::vector<at::Tensor> own(group.size(), at::zeros_like(x));
    own[group.rank()] = x;
    return fold(all_reduce(at::stack(own), ReduceOp::kSum, group, loss), op);
  }
  const auto map = [&](const at::Tensor& own) {
    at::Tensor result = dense_copy(own);
    group.all_reduce(result, op);
    return result;
  };
  return apply_alike(
      x, false, group, map, [op, group, loss](const at::Tensor& grad) {
        return weighted(loss == Loss::kPerRank
                            ? all_reduce(grad, ReduceOp::kSum, group)
                            : replicate(grad, group),
                        op, group);
      });
}

std::vector<at::Tensor> all_gather(const at::Tensor& x, const Group& group) {
  const detail::Shapes shapes =
      detail::exchange_shapes(std::vector(group.size(), x), group);
  return shapes.cut(
      all_gather_flat(x.reshape({-1}), shapes.counts(), group, shapes.tracked));
}

at::Tensor all_gather_single(const at::Tensor& x, std::int64_t dim,
                             const Group& group) {
  dim = c10::maybe_wrap_dim(dim, x.dim());
  at::DimVector shape(x.sizes());
  shape.insert(shape.begin(), group.size());
  const at::Tensor stacked = agreeing_on(x.sizes(), group, [&] {
    return all_gather_flat(x.reshape({-1}), Counts(group.size(), x.numel()),
                           group)
        .view(shape);
  });
  return x.dim() == 0
             ? stacked
             : stacked.movedim(0, dim).flatten(dim, dim + 1).contiguous();
}

at::Tensor reduce_scatter(at::TensorList xs, ReduceOp op, const Group& group) {
  const at::Tensor flat = detail::join_flat("reduce_scatter", xs, group);
  Counts counts;
  for (const at::Tensor& x : xs) {
    counts.push_back(x.numel());
  }
  return reduce_scatter_flat(flat, op, counts, group)
      .view(xs[group.rank()].sizes());
}

at::Tensor reduce_scatter_single(const at::Tensor& x, ReduceOp op,
                                 std::int64_t dim, const Group& group) {
  dim = c10::maybe_wrap_dim(dim, x.dim(), /*wrap_scalar=*/false);
  if (x.size(dim) % group.size() != 0) {
    detail::refuse("reduce_scatter_single: dimension ", dim, " of ", x.sizes(),
                   " does not divide evenly among ", group.size(), " ranks");
  }
  const at::Tensor stacked =
      x.unflatten(dim, {group.size(), x.size(dim) / group.size()})
          .movedim(dim, 0);
  return agreeing_on(stacked.sizes(), group, [&] {
    return reduce_scatter_flat(stacked.reshape({-1}), op,
                               Counts(group.size(), x.numel() / group.size()),
                               group)
        .view(stacked.sizes().slice(1));
  });
}

at::Tensor broadcast(const at::Tensor& x, int root, const Group& group) {
  detail::check_root("broadcast", root, group.size());
  const auto map = [&](const at::Tensor& own) {
    at::Tensor result =
        group.rank() == root ? dense_copy(own) : own.new_empty(own.sizes());
    group.broadcast(result, root);
    return result;
  };
  return apply_alike(x, on_any_rank(is_tracked(x), group), group, map,
                     [root, group](const at::Tensor& grad) {
                       return reduce(grad, root, ReduceOp::kSum, group);
                     });
}

at::Tensor reduce(const at::Tensor& x, int root, ReduceOp op,
                  const Group& group) {
  detail::check_root("reduce", root, group.size());
  const bool tracked = on_any_rank(is_tracked(x), group);
  if (tracked && !is_linear(op)) {
    return fold(at::stack(gather(x, root, group)), op);
  }
  const auto map = [&](const at::Tensor& own) {
    const bool is_root = group.rank() == root;
    const at::Tensor result = is_root ? dense_copy(own) : own;
    group.reduce(result, root, op);
    return is_root ? result : at::zeros_like(own);
  };
  return apply_alike(x, tracked, group, map,
                     [root, op, group](const at::Tensor& grad) {
                       return weighted(broadcast(grad, root, group), op, group);
                     });
}

}  // namespace costep::functional
