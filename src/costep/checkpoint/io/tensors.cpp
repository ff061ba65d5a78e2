#include "costep/checkpoint/io/tensors.h"

#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <numeric>

#include "costep/base/pages.h"

namespace costep::checkpoint::detail {
namespace {

constexpr auto kScalarTypes =
    std::to_array<std::pair<std::string_view, at::ScalarType>>({
        {"bool", at::kBool},
        {"uint8", at::kByte},
        {"uint16", at::kUInt16},
        {"uint32", at::kUInt32},
        {"uint64", at::kUInt64},
        {"int8", at::kChar},
        {"int16", at::kShort},
        {"int32", at::kInt},
        {"int64", at::kLong},
        {"float8_e4m3fn", at::kFloat8_e4m3fn},
        {"float8_e5m2", at::kFloat8_e5m2},
        {"bfloat16", at::kBFloat16},
        {"float16", at::kHalf},
        {"float32", at::kFloat},
        {"float64", at::kDouble},
        {"complex32", at::kComplexHalf},
        {"complex64", at::kComplexFloat},
        {"complex128", at::kComplexDouble},
    });

at::Tensor clone_of(const at::Tensor& tensor) {
  const bool is_plain = tensor.is_cpu() && tensor.layout() == at::kStrided &&
                        !tensor.is_nested() && !tensor.is_quantized() &&
                        !tensor.key_set().has(c10::DispatchKey::Python) &&
                        tensor.is_contiguous();
  if (!is_plain) {
    return tensor.clone();
  }
  return vector_to_fill(tensor.numel(), tensor.scalar_type())
      .resize_(tensor.sizes())
      .copy_(tensor);
}

void clone_tensors(Value& value) {
  if (auto* tensor = std::get_if<at::Tensor>(&value.data)) {
    *tensor = clone_of(tensor->detach());
  } else if (auto* list = std::get_if<Value::List>(&value.data)) {
    std::ranges::for_each(*list, clone_tensors);
  } else if (auto* dict = std::get_if<Value::Dict>(&value.data)) {
    std::ranges::for_each(*dict, clone_tensors,
                          &Value::Dict::value_type::second);
  }
}

}  // namespace

const Dtype& dtype_of(const at::Tensor& tensor, const std::string& path) {
  if (tensor.key_set().has(c10::DispatchKey::Python)) {
    refuse("'", path, "' is a tensor subclass; a checkpoint holds plain ",
           "tensors and DTensors");
  }
  if (tensor.layout() != at::kStrided || tensor.is_nested() ||
      tensor.is_meta()) {
    refuse("'", path, "' is a sparse, nested or meta tensor; a checkpoint ",
           "holds dense ones");
  }
  for (const auto& [name, type] : kScalarTypes) {
    if (type == tensor.scalar_type()) {
      return dtype_named(name);
    }
  }
  refuse("'", path, "' is ", tensor.scalar_type(),
         ", which a checkpoint cannot hold");
}

at::ScalarType scalar_type_of(const Dtype& dtype) {
  return std::ranges::find(kScalarTypes, dtype.name,
                           [](const auto& pair) { return pair.first; })
      ->second;
}

std::vector<std::int64_t> order_of(at::IntArrayRef sizes,
                                   at::IntArrayRef strides) {
  std::vector<std::int64_t> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::int64_t dim) {
    return std::pair(-strides[dim], dim);
  });
  std::vector<std::int64_t> significant = order;
  std::erase_if(significant, [&](std::int64_t dim) { return sizes[dim] < 2; });
  if (std::ranges::is_sorted(significant)) {
    order.clear();
  }
  return order;
}

at::Tensor vector_to_fill(std::int64_t length, at::ScalarType type) {
  const std::size_t bytes = length * c10::elementSize(type);
  return at::empty({0}, type).set_(c10::Storage(
      c10::Storage::use_byte_size_t(), bytes,
      costep::detail::allocate_pages(bytes), c10::GetCPUAllocator(),
      /*resizable=*/true));
}

Value deep_copy(Value value) {
  clone_tensors(value);
  return value;
}

void check_fit(const at::Tensor& target, const at::Tensor& saved,
               std::string_view name, bool converts) {
  if (!saved.defined()) {
    fail("'", name, "' is a tensor here, but None in the checkpoint");
  }
  converts =
      converts && ((target.is_floating_point() && saved.is_floating_point()) ||
                   (target.is_complex() && saved.is_complex()));
  if (target.sizes() != saved.sizes() ||
      (target.dtype() != saved.dtype() && !converts)) {
    fail("'", name, "' is ", target.scalar_type(), target.sizes(),
         " here, but ", saved.scalar_type(), saved.sizes(),
         " in the checkpoint");
  }
  if (target.is_meta()) {
    fail("'", name, "' is on the meta device, and has no memory to load into");
  }
}

void copy_into(const at::Tensor& target, const at::Tensor& saved,
               std::string_view name, bool converts) {
  check_fit(target, saved, name, converts);
  const c10::NoGradGuard no_grad;
  target.copy_(saved);
}

}  // namespace costep::checkpoint::detail
