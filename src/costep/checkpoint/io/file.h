#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

#include "costep/base/descriptor.h"

namespace costep::checkpoint::detail {

/// An open file or directory. A failure is a CheckpointError that names it.
class File {
 public:
  /// Refuses anything but a regular file, since reading a pipe could block.
  static File open(const std::filesystem::path& path);
  static File open_directory(const std::filesystem::path& path);

  /// Refuses a file that exists.
  static File create(const std::filesystem::path& path);

  /// Creates an empty file, unless it exists.
  static void touch(const std::filesystem::path& path);

  std::int64_t size() const;
  void read(std::int64_t offset, char* out, std::int64_t bytes) const;
  std::string read(std::int64_t offset, std::int64_t bytes) const;
  void write(std::string_view bytes) const;

  /// Asks the system to start writing these bytes to the disk.
  void start_sync(std::int64_t offset, std::int64_t bytes) const;

  /// Returns once the contents would survive a loss of power.
  void sync() const;

  int descriptor() const { return descriptor_.get(); }

 private:
  File(std::filesystem::path path, int flags);

  [[noreturn]] void report(const char* action) const;

  std::filesystem::path path_;
  costep::detail::Descriptor descriptor_;
};

}  // namespace costep::checkpoint::detail
