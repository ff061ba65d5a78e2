#pragma once

// The names from LibTorch's private namespaces that costep uses. If a new
// version moves one, the build fails here. `./dev lint` refuses any other use.
// comm/network/c10d_versions.h has what differs between the versions.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/autograd/variable.h>

namespace costep::torch_private {

using at::detail::check_size_nonnegative;
using at::detail::computeStorageNbytes;
using at::detail::computeStorageNbytesContiguous;
using at::detail::createCPUGenerator;
using at::detail::empty_cpu;
using at::detail::getDefaultCPUGenerator;
using at::detail::make_tensor;
using at::internal::lazy_init_num_threads;
using c10::detail::getNonDeterministicRandom;
using c10::impl::ExcludeDispatchKeyGuard;
using c10::impl::hasDeviceGuardImpl;
using c10::impl::tls_set_dispatch_key_included;
using c10::impl::VirtualGuardImpl;
using torch::autograd::impl::get_autograd_meta;
using torch::autograd::impl::grad_accumulator;
using torch::autograd::impl::gradient_edge;
using torch::autograd::impl::hooks;
using torch::autograd::impl::is_tensor_stealable;
using torch::autograd::impl::try_get_grad_accumulator;

}  // namespace costep::torch_private
