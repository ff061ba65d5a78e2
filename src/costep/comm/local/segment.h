#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "costep/base/descriptor.h"

namespace costep::detail {

/// A multiple of every supported page size.
inline constexpr std::int64_t kPage = 65536;
inline constexpr std::int64_t kCacheLine = 64;

constexpr std::int64_t round_up(std::int64_t value, std::int64_t unit) {
  return (value + unit - 1) / unit * unit;
}

/// A range of a segment, mapped into this process.
class Mapping {
 public:
  Mapping(int descriptor, std::int64_t offset, std::int64_t bytes);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  std::byte* data() const { return data_; }
  std::int64_t bytes() const { return bytes_; }

  /// Returns the memory to the system, for every process that maps it.
  void discard() const;

 private:
  std::byte* data_;
  std::int64_t bytes_;
};

/// Shared memory without a name: it is reached only through its descriptor,
/// vanishes with its last user, and does not count against /dev/shm.
class Segment {
 public:
  /// A new segment of zeros, which takes memory only as it is touched.
  explicit Segment(std::int64_t bytes);

  /// The segment that a peer passed.
  explicit Segment(Descriptor descriptor)
      : descriptor_(std::move(descriptor)) {}

  int descriptor() const { return descriptor_.get(); }

  /// Takes the memory for a range now, growing the segment if need be, so that
  /// a shortage is an error here and not a signal later.
  void reserve(std::int64_t offset, std::int64_t bytes) const;

  /// Maps a range. Threads that ask for the same one share the mapping.
  std::shared_ptr<Mapping> map(std::int64_t offset, std::int64_t bytes);

  /// Marks `rank` as alive. The mark is a record lock, which a forked child
  /// does not inherit and which the kernel drops when the process ends.
  void mark_alive(int rank) const;

  /// Whether another process holds the mark of `rank`.
  bool is_alive(int rank) const;

 private:
  Descriptor descriptor_;
  std::mutex mutex_;
  std::map<std::int64_t, std::weak_ptr<Mapping>> mappings_;
};

}  // namespace costep::detail
