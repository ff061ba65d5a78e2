// Linked into the test programs under ThreadSanitizer, and not instrumented.
//
// tests/tsan.supp hides the calls that LibTorch makes, which the sanitizer
// knows by their return address. But a function of LibTorch may end in a jump
// to pthread_mutex_unlock. That returns to the function's caller, who then
// seems to unlock a mutex that nobody has locked. So an unlock is hidden here
// exactly when its lock was. Every other call goes on to the sanitizer by a
// jump, which keeps its return address and needs this file to be optimized.

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <string_view>

using MutexCall = int(pthread_mutex_t*) noexcept;
extern "C" MutexCall sanitized_lock __asm__("__interceptor_pthread_mutex_lock");
extern "C" MutexCall sanitized_unlock __asm__(
    "__interceptor_pthread_mutex_unlock");

namespace {

// Set before main, and so before any second thread.
std::uintptr_t libtorch_begin = 0;
std::uintptr_t libtorch_end = 0;
MutexCall* plain_unlock = nullptr;

/// The mutexes that LibTorch holds on this thread, and null in the free places.
thread_local std::array<pthread_mutex_t*, 64> hidden{};

int find_libtorch(dl_phdr_info* library, std::size_t /*size*/, void* /*data*/) {
  if (std::string_view(library->dlpi_name).ends_with("/libtorch_cpu.so")) {
    const auto* segments = library->dlpi_phdr;
    libtorch_begin = library->dlpi_addr;
    for (int i = 0; i < library->dlpi_phnum; ++i) {
      libtorch_end = std::max<std::uintptr_t>(
          libtorch_end,
          libtorch_begin + segments[i].p_vaddr + segments[i].p_memsz);
    }
  }
  return 0;
}

[[gnu::constructor]] void start() {
  plain_unlock = reinterpret_cast<MutexCall*>(
      dlsym(dlopen("libpthread.so.0", RTLD_LAZY), "pthread_mutex_unlock"));
  dl_iterate_phdr(find_libtorch, nullptr);
}

/// Whether `hidden` had an `old` to replace.
bool replace(const pthread_mutex_t* old, pthread_mutex_t* mutex) {
  for (pthread_mutex_t*& place : hidden) {
    if (place == old) {
      place = mutex;
      return true;
    }
  }
  return false;
}

}  // namespace

extern "C" int pthread_mutex_lock(pthread_mutex_t* mutex) noexcept {
  const auto caller =
      reinterpret_cast<std::uintptr_t>(__builtin_return_address(0));
  if (libtorch_begin <= caller && caller < libtorch_end) {
    replace(nullptr, mutex);
  }
  return sanitized_lock(mutex);
}

extern "C" int pthread_mutex_unlock(pthread_mutex_t* mutex) noexcept {
  return replace(mutex, nullptr) ? plain_unlock(mutex)
                                 : sanitized_unlock(mutex);
}
