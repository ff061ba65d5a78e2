#include "costep/checkpoint/io/path.h"

#include <fcntl.h>
#include <pwd.h>

#include <array>
#include <cstdlib>

#include "costep/base/descriptor.h"
#include "costep/error.h"

namespace costep::checkpoint::detail {
namespace {

/// An empty `user` is this process's. The result is empty if there is none.
std::string home_of(const std::string& user) {
  if (const char* home = std::getenv("HOME"); home != nullptr && user.empty()) {
    return home;
  }
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 16384> buffer{};
  if (user.empty()) {
    getpwuid_r(getuid(), &entry, buffer.data(), buffer.size(), &found);
  } else {
    getpwnam_r(user.c_str(), &entry, buffer.data(), buffer.size(), &found);
  }
  return found != nullptr ? found->pw_dir : "";
}

}  // namespace

std::filesystem::path absolute_path(const std::filesystem::path& path) {
  using costep::detail::refuse;
  std::string text = path;
  if (text.empty() || text.find('\0') != std::string::npos) {
    refuse("the path of a checkpoint must not be empty, or hold a null byte");
  }
  const std::string first = text.substr(0, text.find('/'));
  // Python's Path leaves only one slash of "s3://bucket".
  if (first.ends_with(':') && first != text) {
    refuse(path,
           " is a URL, but a checkpoint needs a directory; mount the "
           "storage, or start the path with ./ if it does name a folder");
  }
  if (first.starts_with('~')) {
    const std::string home = home_of(first.substr(1));
    if (home.empty()) {
      refuse(path, " starts with '", first,
             "', which is no known home folder; "
             "start the path with ./ if a folder has that name");
    }
    text.replace(0, first.size(), home);
  }
  return std::filesystem::absolute(text);
}

void refresh(const std::filesystem::path& directory) {
  std::filesystem::path reached;
  for (const std::filesystem::path& name : directory) {
    reached /= name;
    // Whoever uses the directory next reports a failure.
    const costep::detail::Descriptor opened(
        open(reached.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  }
}

}  // namespace costep::checkpoint::detail
