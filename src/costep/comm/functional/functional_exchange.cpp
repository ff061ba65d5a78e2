// The differentiable collectives that only move data. All are
// all_to_all_single, whose adjoint is itself with the splits exchanged.

#include <ATen/ops/empty.h>

#include <numeric>

#include "costep/comm/call.h"
#include "costep/comm/functional.h"
#include "costep/comm/functional/linear_map.h"
#include "costep/comm/functional/shapes.h"

namespace costep::functional {
namespace {

using Counts = std::vector<std::int64_t>;
using Tensors = std::vector<at::Tensor>;

/// Moves rows, once the ranks know how many come.
at::Tensor move_rows(const at::Tensor& x, const Counts& received,
                     const Counts& sent, bool tracked, const Group& group) {
  const auto map = [&](const at::Tensor& rows) {
    at::DimVector shape(rows.sizes());
    shape[0] = std::reduce(received.begin(), received.end());
    at::Tensor result = rows.new_empty(shape);
    group.all_to_all_single(result, rows, received, sent);
    return result;
  };
  return detail::apply_linear(
      x, tracked, map, [received, sent, group](const at::Tensor& grad) {
        return all_to_all_single(grad, sent, received, group);
      });
}

/// What arrives when `xs` is sent. `elements` has their elements in a row.
struct Arrived {
  detail::Shapes shapes;
  at::Tensor flat;

  Arrived(at::TensorList xs, const at::Tensor& elements, const Group& group)
      : shapes(detail::exchange_shapes(xs, group)) {
    Counts sent;
    for (const at::Tensor& x : xs) {
      sent.push_back(x.defined() ? x.numel() : 0);
    }
    flat = move_rows(
        elements.defined()
            ? elements
            : at::empty({0}, at::device(shapes.device).dtype(shapes.dtype)),
        shapes.counts(), sent, shapes.tracked, group);
  }
};

}  // namespace

at::Tensor all_to_all_single(const at::Tensor& x, at::IntArrayRef output_splits,
                             at::IntArrayRef input_splits, const Group& group) {
  const Counts sent = detail::rows_by_rank("all_to_all_single", x.sizes(),
                                           input_splits, group.size());
  if (!output_splits.empty() && std::ssize(output_splits) != group.size()) {
    detail::refuse("all_to_all_single: expected ", group.size(),
                   " output split sizes, but got ", output_splits);
  }
  const detail::Shapes shapes =
      detail::exchange_shapes(x.split_with_sizes(sent), group);
  Counts received;
  for (int peer = 0; peer < group.size(); ++peer) {
    const at::IntArrayRef shape = shapes.of_rank[peer];
    const std::int64_t rows = shape.empty() ? -1 : shape[0];
    if (rows < 0 || shape.slice(1) != x.sizes().slice(1) ||
        (!output_splits.empty() && rows != output_splits[peer])) {
      at::DimVector expected(x.sizes());
      expected[0] = output_splits.empty() ? rows : output_splits[peer];
      detail::disagree(
          group, c10::str("in all_to_all_single, rank ", peer, " sends ", shape,
                          " to rank ", group.rank(), ", which expects ",
                          at::IntArrayRef(expected)));
    }
    received.push_back(rows);
  }
  return move_rows(x, received, sent, shapes.tracked, group);
}

Tensors all_to_all(at::TensorList xs, const Group& group) {
  const Arrived arrived(xs, detail::join_flat("all_to_all", xs, group), group);
  return arrived.shapes.cut(arrived.flat);
}

Tensors gather(const at::Tensor& x, int root, const Group& group) {
  detail::check_root("gather", root, group.size());
  Tensors xs(group.size());
  xs[root] = x;
  const Arrived arrived(xs, x.reshape({-1}), group);
  if (group.rank() == root) {
    return arrived.shapes.cut(arrived.flat);
  }
  // The sum of nothing is a zero that leads back to the exchange.
  std::ranges::fill(xs, arrived.flat.sum(x.scalar_type()).expand(x.sizes()));
  return xs;
}

at::Tensor scatter(at::TensorList xs, int root, const Group& group) {
  detail::check_root("scatter", root, group.size());
  const bool sends = group.rank() == root;
  at::Tensor elements;
  if (sends || !xs.empty()) {
    // Sending none of them keeps the exchange on the way to their gradients.
    elements = detail::join_flat("scatter", xs, group)
                   .slice(0, 0, sends ? INT64_MAX : 0);
  }
  const Arrived arrived(sends ? xs.vec() : Tensors(group.size()), elements,
                        group);
  return arrived.flat.view(arrived.shapes.of_rank[root]);
}

}  // namespace costep::functional
