#include "costep/kernels/gpu/runtime.h"

#include <dlfcn.h>

#include <filesystem>
#include <map>
#include <mutex>

#include "costep/error.h"
#include "costep/kernels/gpu/grid.h"

namespace costep::kernels::gpu {
namespace {

/// The folder of this library, found while a relative path still leads there.
const std::filesystem::path kOwnFolder = [] {
  Dl_info info{};
  dladdr(&kOwnFolder, &info);
  std::error_code ignored;
  return std::filesystem::absolute(info.dli_fname, ignored).parent_path();
}();

const Runtime* open_runtime(std::string_view device_type) {
  const auto path = kOwnFolder / c10::str("libcostep_", device_type, ".so");
  if (!std::filesystem::exists(path)) {
    return nullptr;
  }
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* entry =
      library != nullptr ? dlsym(library, "costep_gpu_runtime") : nullptr;
  if (entry == nullptr) {
    throw Error(c10::str("they cannot be loaded: ", dlerror()));
  }
  return reinterpret_cast<decltype(&costep_gpu_runtime)>(entry)();
}

}  // namespace

std::int64_t count_sums(std::span<const Span> spans) {
  std::int64_t count = 0;
  for (const Span& span : spans) {
    count += blocks_for(span, kElementsPerSum);
  }
  return count;
}

const Runtime* load_runtime(std::string_view device_type) {
  static std::mutex mutex;
  static std::map<std::string, const Runtime*, std::less<>> loaded;
  const std::scoped_lock lock(mutex);
  auto found = loaded.find(device_type);
  if (found == loaded.end()) {
    found = loaded.emplace(device_type, open_runtime(device_type)).first;
  }
  return found->second;
}

}  // namespace costep::kernels::gpu
