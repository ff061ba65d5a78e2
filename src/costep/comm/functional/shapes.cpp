#include "costep/comm/functional/shapes.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

#include "costep/comm/functional/linear_map.h"

namespace costep::detail {
namespace {

struct Notice {
  std::array<std::int64_t, 15> sizes{};
  std::int8_t dims = 1;
  at::ScalarType dtype =
      at::ScalarType::Undefined;      // of any of the sender's tensors
  c10::DeviceType device = at::kCPU;  // likewise
  bool tracked = false;
};

}  // namespace

std::vector<std::int64_t> Shapes::counts() const {
  std::vector<std::int64_t> counts;
  counts.reserve(of_rank.size());
  for (const at::DimVector& shape : of_rank) {
    counts.push_back(c10::multiply_integers(shape));
  }
  return counts;
}

std::vector<at::Tensor> Shapes::cut(const at::Tensor& flat) const {
  // The parts are disjoint, so each may be changed in place like a new tensor.
  std::vector<at::Tensor> parts = flat.unsafe_split_with_sizes(counts());
  for (std::size_t rank = 0; rank < parts.size(); ++rank) {
    parts[rank] = parts[rank].view(of_rank[rank]);
  }
  return parts;
}

Shapes exchange_shapes(at::TensorList xs, const Group& group) {
  Notice common;
  for (const at::Tensor& x : xs) {
    if (x.defined()) {
      if (x.dim() > std::ssize(common.sizes)) {
        refuse("a tensor has ", x.dim(), " dimensions, but at most ",
               common.sizes.size(), " are supported");
      }
      common.dtype = x.scalar_type();
      common.device = x.device().type();
      common.tracked |= is_tracked(x);
    }
  }
  const at::Tensor sent = at::empty({group.size(), sizeof(Notice)}, at::kByte);
  const at::Tensor received =
      at::empty({group.size(), sizeof(Notice)}, at::kByte);
  for (int rank = 0; rank < group.size(); ++rank) {
    Notice& notice = static_cast<Notice*>(sent.data_ptr())[rank] = common;
    if (xs[rank].defined()) {
      notice.dims = static_cast<std::int8_t>(xs[rank].dim());
      std::ranges::copy(xs[rank].sizes(), notice.sizes.begin());
    }
  }
  group.all_to_all_single(received, sent);

  Shapes shapes;
  int typed = -1;
  for (int rank = 0; rank < group.size(); ++rank) {
    const Notice& notice =
        static_cast<const Notice*>(received.const_data_ptr())[rank];
    shapes.of_rank.emplace_back(notice.sizes.begin(),
                                notice.sizes.begin() + notice.dims);
    shapes.tracked |= notice.tracked;
    if (notice.dtype != at::ScalarType::Undefined) {
      if (typed >= 0 && notice.dtype != shapes.dtype) {
        disagree(group,
                 c10::str("rank ", typed, " passes ", shapes.dtype,
                          ", but rank ", rank, " passes ", notice.dtype));
      }
      shapes.dtype = notice.dtype;
      shapes.device = notice.device;
      typed = rank;
    }
  }
  return shapes;
}

at::Tensor join_flat(const char* op, at::TensorList xs, const Group& group) {
  if (std::ssize(xs) != group.size()) {
    refuse(op, ": expected a list of ", group.size(),
           " inputs, one a rank, but got ", xs.size());
  }
  std::vector<at::Tensor> vectors;
  for (const at::Tensor& x : xs) {
    if (x.scalar_type() != xs[0].scalar_type()) {
      refuse(op, ": the tensors must have one dtype, but have ",
             xs[0].scalar_type(), " and ", x.scalar_type());
    }
    vectors.push_back(x.reshape({-1}));
  }
  return at::cat(vectors);
}

void disagree(const Group& group, const std::string& how) {
  const std::string reason = "the ranks disagree: " + how;
  group.abort(reason);
  throw CommError(reason);
}

}  // namespace costep::detail
