#include "costep/rpc/transport/arrays.h"

#include <ATen/ops/_make_per_channel_quantized_tensor.h>
#include <ATen/ops/_make_per_tensor_quantized_tensor.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <bit>

#include "costep/base/torch_private.h"
#include "costep/rpc/error.h"

namespace costep::rpc::detail {
namespace {

// The first part of a tensor has its form as its role. Except in the dense
// form, that part is a vector of integers, and the others follow it.
enum Form : uint8_t {
  kDense,
  kCoo,         // sizes and coalesced; indices, values
  kCompressed,  // sizes and layout; compressed indices, plain indices, values
  kPerTensor,   // scale's bits and zero point; integers
  kPerChannel,  // axis; integers, scales, zero points
  kPlaces,      // no tensor; a row of device type, index and mapped for each
};
constexpr uint8_t kRequiresGrad = 0x80;

at::Tensor dense(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense() && !tensor.is_conj() &&
      !tensor.is_neg() && !tensor._is_zerotensor()) {
    return tensor;
  }
  // An expanded view can be far larger than its memory.
  wire::require(static_cast<uint64_t>(tensor.numel()) <=
                    wire::kMaxPacketBytes / tensor.itemsize(),
                "a tensor is over the limit of 64 GiB");
  return at::empty(tensor.sizes(), tensor.options()).copy_(tensor);
}

at::Tensor integers(at::IntArrayRef first, int64_t last) {
  at::Tensor vector = at::empty({std::ssize(first) + 1}, at::kLong);
  *std::ranges::copy(first, vector.data_ptr<int64_t>()).out = last;
  return vector;
}

void check_can_travel(const at::Tensor& tensor) {
  if (tensor.is_nested() || tensor.is_mkldnn() ||
      tensor.unsafeGetTensorImpl()->is_python_dispatch() ||
      tensor.scalar_type() == at::kQUInt4x2 ||
      tensor.scalar_type() == at::kQUInt2x4) {
    refuse(
        "RPC cannot send nested, MKL-DNN, wrapper or sub-byte quantized "
        "tensors; convert to a plain tensor first");
  }
  if (!tensor.is_cpu()) {
    refuse("RPC sends only CPU and GPU tensors, but got one on ",
           tensor.device());
  }
}

void split_one(const at::Tensor& tensor, std::vector<Part>& parts) {
  const auto add = [&](Form form, std::initializer_list<at::Tensor> members) {
    uint8_t role = form | (tensor.requires_grad() ? kRequiresGrad : 0);
    for (const at::Tensor& member : members) {
      parts.push_back({dense(member), std::exchange(role, 0)});
    }
  };
  const at::Layout layout = tensor.layout();
  if (layout == at::kSparse) {
    add(kCoo, {integers(tensor.sizes(), tensor.is_coalesced()),
               tensor._indices(), tensor._values()});
  } else if (layout != at::kStrided) {
    const bool rows = layout == at::kSparseCsr || layout == at::kSparseBsr;
    add(kCompressed,
        {integers(tensor.sizes(), static_cast<int64_t>(layout)),
         rows ? tensor.crow_indices() : tensor.ccol_indices(),
         rows ? tensor.col_indices() : tensor.row_indices(), tensor.values()});
  } else if (!tensor.is_quantized()) {
    add(kDense, {tensor});
  } else if (tensor.qscheme() == at::kPerTensorAffine) {
    add(kPerTensor, {integers(std::bit_cast<int64_t>(tensor.q_scale()),
                              tensor.q_zero_point()),
                     tensor.int_repr()});
  } else {
    add(kPerChannel,
        {integers({}, tensor.q_per_channel_axis()), tensor.int_repr(),
         tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()});
  }
}

// Takes the parts of one tensor from `parts[next]` on.
at::Tensor join_one(std::vector<Part>& parts, size_t& next) {
  const int form = parts[next].role & ~kRequiresGrad;
  const auto take = [&] { return std::move(parts.at(next++).tensor); };
  if (form == kDense) {
    return take();
  }
  const at::Tensor vector = take();
  wire::require(vector.numel() > 0, "a tensor's description is empty");
  const at::IntArrayRef first(vector.const_data_ptr<int64_t>(),
                              vector.numel() - 1);
  const int64_t last = *first.end();
  const at::Tensor a = take();
  if (form == kPerTensor) {
    return at::_make_per_tensor_quantized_tensor(
        a, std::bit_cast<double>(first.at(0)), last);
  }
  const at::Tensor b = take();
  if (form == kCoo) {
    return at::_sparse_coo_tensor_unsafe(
        a, b, first, b.options().layout(at::kSparse), last != 0);
  }
  const at::Tensor c = take();
  if (form == kPerChannel) {
    return at::_make_per_channel_quantized_tensor(a, b, c, last);
  }
  wire::require(form == kCompressed, "a tensor has an unknown form");
  return at::_sparse_compressed_tensor_unsafe(
      a, b, c, first, c.options().layout(static_cast<at::Layout>(last)));
}

}  // namespace

std::vector<Part> split(const std::vector<at::Tensor>& tensors) {
  const c10::NoGradGuard no_grad;
  std::vector<Part> parts;
  parts.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) {
    check_can_travel(tensor);
    split_one(tensor, parts);
  }
  return parts;
}

std::vector<at::Tensor> join(std::vector<Part> parts) {
  std::vector<at::Tensor> tensors;
  for (size_t next = 0; next < parts.size();) {
    const bool requires_grad = (parts[next].role & kRequiresGrad) != 0;
    tensors.push_back(join_one(parts, next));
    if (requires_grad) {
      tensors.back().set_requires_grad(true);
    }
  }
  return tensors;
}

Part part_for(const std::vector<Place>& places) {
  at::Tensor rows = at::empty({std::ssize(places), 3}, at::kChar);
  auto* next = rows.mutable_data_ptr<int8_t>();
  for (const auto& [device, mapped] : places) {
    *next++ = static_cast<int8_t>(device.type());
    *next++ = device.index();
    *next++ = mapped ? 1 : 0;
  }
  return {std::move(rows), kPlaces};
}

std::vector<Place> take_places(std::vector<Part>& parts) {
  std::vector<Place> places;
  if (parts.empty() || parts.back().role != kPlaces) {
    return places;
  }
  const at::Tensor rows = std::move(parts.back().tensor);
  parts.pop_back();
  const auto* row = rows.const_data_ptr<int8_t>();
  for (int64_t i = 0; i < rows.numel() / 3; ++i, row += 3) {
    const auto type = static_cast<c10::DeviceType>(row[0]);
    wire::require(c10::isValidDeviceType(type) &&
                      (type == at::kCPU ? row[1] == -1 : row[1] >= 0),
                  "a tensor has an unknown device");
    places.push_back({{type, row[1]}, row[2] != 0});
  }
  return places;
}

wire::Array describe(const Part& part) {
  const at::Tensor& tensor = part.tensor;
  return {.dtype = static_cast<uint8_t>(tensor.scalar_type()),
          .item_bytes = static_cast<uint8_t>(tensor.itemsize()),
          .role = part.role,
          .sizes = tensor.sizes().vec(),
          .strides = tensor.strides().vec()};
}

at::Tensor materialise(const wire::Array& array, c10::Storage storage) {
  const auto dtype = static_cast<at::ScalarType>(array.dtype);
  wire::require(array.dtype < static_cast<int>(at::ScalarType::Undefined) &&
                    !at::isQIntType(dtype) &&
                    at::elementSize(dtype) == array.item_bytes,
                "a tensor has an unknown dtype");
  at::Tensor tensor = torch_private::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
      c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(array.sizes,
                                                      array.strides);
  return tensor;
}

}  // namespace costep::rpc::detail
