#include "costep/checkpoint/io/file.h"

#include <fcntl.h>
#include <sys/stat.h>

#include "costep/checkpoint/error.h"

namespace costep::checkpoint::detail {
namespace {

auto uninterrupted(const auto& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) {
    result = call();
  }
  return result;
}

}  // namespace

File::File(std::filesystem::path path, int flags)
    : path_(std::move(path)), descriptor_(uninterrupted([&] {
        return ::open(path_.c_str(), flags | O_CLOEXEC, 0666);
      })) {
  if (!descriptor_) {
    report((flags & O_CREAT) != 0 ? "create" : "open");
  }
}

File File::open(const std::filesystem::path& path) {
  File file(path, O_RDONLY | O_NONBLOCK);
  if (!std::filesystem::is_regular_file(path)) {
    fail(path, " is not a regular file");
  }
  return file;
}

File File::open_directory(const std::filesystem::path& path) {
  return {path, O_RDONLY | O_DIRECTORY};
}

File File::create(const std::filesystem::path& path) {
  return {path, O_WRONLY | O_CREAT | O_EXCL};
}

void File::touch(const std::filesystem::path& path) {
  const File file(path, O_RDONLY | O_CREAT | O_NONBLOCK);
}

std::int64_t File::size() const {
  struct stat status{};
  if (fstat(descriptor(), &status) != 0) {
    report("examine");
  }
  return status.st_size;
}

void File::read(std::int64_t offset, char* out, std::int64_t bytes) const {
  for (std::int64_t done = 0; done < bytes;) {
    const std::int64_t more = uninterrupted([&] {
      return pread(descriptor(), out + done, bytes - done, offset + done);
    });
    if (more < 0) {
      report("read");
    }
    if (more == 0) {
      fail(path_, " ends too early");
    }
    done += more;
  }
}

std::string File::read(std::int64_t offset, std::int64_t bytes) const {
  std::string text(bytes, '\0');
  read(offset, text.data(), bytes);
  return text;
}

void File::write(std::string_view bytes) const {
  while (!bytes.empty()) {
    const std::int64_t written = uninterrupted(
        [&] { return ::write(descriptor(), bytes.data(), bytes.size()); });
    if (written < 0) {
      report("write");
    }
    bytes.remove_prefix(written);
  }
}

void File::start_sync(std::int64_t offset, std::int64_t bytes) const {
  // Without a wait this consumes no error, so sync() still reports it.
  sync_file_range(descriptor(), offset, bytes, SYNC_FILE_RANGE_WRITE);
}

void File::sync() const {
  // EINVAL comes from file systems that have nothing to do for a directory.
  if (uninterrupted([&] { return fsync(descriptor()); }) != 0 &&
      errno != EINVAL) {
    report("write");
  }
}

void File::report(const char* action) const {
  const std::string reason = std::generic_category().message(errno);
  fail("could not ", action, " ", path_, ": ", reason);
}

}  // namespace costep::checkpoint::detail
