#include "costep/comm/threads/thread_rank.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/AutogradState.h>
#include <dlfcn.h>
#include <torch/library.h>

#include "costep/base/cores.h"
#include "costep/base/torch_private.h"
#include "costep/comm/spawn.h"
#include "costep/error.h"

namespace costep {
namespace detail {
namespace {

// A thread rank carries this dispatch key, which PyTorch itself leaves unused.
// Operators fall through it unless they take a generator. CustomRNGKeyId would
// not do: it counts as a back end, so composite kernels would shadow the CPU's.
constexpr c10::DispatchKey kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

thread_local at::Generator* own_generator = nullptr;

/// The position of the operator's optional generator, or -1.
std::ptrdiff_t generator_position(const c10::FunctionSchema& schema) {
  const auto& arguments = schema.arguments();
  const auto found =
      std::ranges::find_if(arguments, [](const c10::Argument& argument) {
        const auto* optional = argument.type()->castRaw<c10::OptionalType>();
        return optional != nullptr && optional->getElementType()->kind() ==
                                          c10::TypeKind::GeneratorType;
      });
  return found == arguments.end() ? -1 : found - arguments.begin();
}

void supply_generator(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                      torch::jit::Stack* stack) {
  c10::IValue& generator =
      *(stack->end() - std::ssize(op.schema().arguments()) +
        generator_position(op.schema()));
  // A Python mode or subclass calls the operator again if it wants real
  // numbers.
  if (own_generator != nullptr && generator.isNone() &&
      keys.highestBackendKey() == c10::BackendComponent::CPUBit &&
      !keys.has(c10::DispatchKey::Python)) {
    generator = *own_generator;
  }
  op.redispatchBoxed(
      keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
}

/// The kernels stay registered, since removing them would race with threads
/// that run operators. Without the key they are never reached. The
/// attribute keeps their pointers in memory, where a leak checker finds them.
bool register_kernels() {
  [[gnu::used]] static auto* const fallback =
      new torch::Library(torch::Library::IMPL, "_", kKey, __FILE__, __LINE__);
  fallback->fallback(torch::CppFunction::makeFallthrough());
  [[gnu::used]] static auto* const aten = new torch::Library(
      torch::Library::IMPL, "aten", kKey, __FILE__, __LINE__);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.getNamespace() == "aten" ? dispatcher.findSchema(name)
                                                  : std::nullopt;
    if (op && generator_position(op->schema()) >= 0 &&
        !op->hasKernelForDispatchKey(kKey)) {
      aten->impl(
          c10::toString(name).c_str(),
          torch::CppFunction::makeFromBoxedFunction<&supply_generator>());
    }
  }
  return true;
}

/// at::set_num_threads would change the count of every later thread too.
void limit_own_threads(int threads) {
  torch_private::lazy_init_num_threads();
  at::get_num_threads();  // LibTorch's own copy of that initialisation
  for (const char* name :
       {"omp_set_num_threads", "MKL_Set_Num_Threads_Local"}) {
    if (void* function = dlsym(RTLD_DEFAULT, name)) {
      reinterpret_cast<void (*)(int)>(function)(threads);
    }
  }
}

}  // namespace

ThreadRank::ThreadRank(int threads)
    : generator_(torch_private::createCPUGenerator(
          torch_private::getNonDeterministicRandom())) {
  if (is_here()) {
    refuse("this thread is already a rank");
  }
  [[maybe_unused]] static const bool registered = register_kernels();
  limit_own_threads(threads);
  // Autograd has one thread for each GPU. A rank that waited there for another,
  // in a collective of its backward pass, would keep the other out.
  c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
  own_generator = &generator_;
  torch_private::tls_set_dispatch_key_included(kKey, true);
}

ThreadRank::~ThreadRank() {
  torch_private::tls_set_dispatch_key_included(kKey, false);
  c10::AutogradState::get_tls_state().set_multithreading_enabled(true);
  own_generator = nullptr;
}

bool ThreadRank::is_here() { return own_generator != nullptr; }

int ThreadRank::share_of_threads(int ranks) {
  return threads_for_each(ranks, at::get_num_threads());
}

}  // namespace detail

at::Generator default_generator() {
  return detail::ThreadRank::is_here()
             ? *detail::own_generator
             : torch_private::getDefaultCPUGenerator();
}

void manual_seed(std::uint64_t seed) {
  at::Generator generator = default_generator();
  const std::lock_guard lock(generator.mutex());
  generator.set_current_seed(seed);
}

}  // namespace costep
