#include "costep/comm/local/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>

namespace costep::detail {
namespace {

/// Growing a file past the limit would raise SIGXFSZ.
void check_file_limit(std::int64_t end) {
  rlimit limit{};
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 &&
      static_cast<rlim_t>(end) > limit.rlim_cur) {
    throw CommError(c10::str("cannot create ", end,
                             " bytes of shared memory: `ulimit -f` allows ",
                             limit.rlim_cur));
  }
}

struct flock mark_of(int rank) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = rank, .l_len = 1};
}

}  // namespace

Mapping::Mapping(int descriptor, std::int64_t offset, std::int64_t bytes)
    : data_(static_cast<std::byte*>(mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                                         MAP_SHARED, descriptor, offset))),
      bytes_(bytes) {
  if (data_ == MAP_FAILED) {
    throw_errno(c10::str("cannot map ", bytes, " bytes of shared memory"));
  }
}

Mapping::~Mapping() { munmap(data_, bytes_); }

void Mapping::discard() const { madvise(data_, bytes_, MADV_REMOVE); }

Segment::Segment(std::int64_t bytes)
    : descriptor_(memfd_create("costep", MFD_CLOEXEC)) {
  check_file_limit(bytes);
  if (!descriptor_ || fchmod(descriptor(), S_IRUSR | S_IWUSR) != 0 ||
      ftruncate(descriptor(), bytes) != 0) {
    throw_errno("cannot create shared memory");
  }
}

void Segment::reserve(std::int64_t offset, std::int64_t bytes) const {
  check_file_limit(offset + bytes);
  // The kernel would try, and end in the out-of-memory killer.
  struct sysinfo system{};
  if (sysinfo(&system) == 0 &&
      static_cast<std::uint64_t>(bytes) / system.mem_unit >
          system.totalram + system.totalswap) {
    throw CommError(c10::str("cannot allocate ", bytes,
                             " bytes of shared memory: the host has less"));
  }
  while (fallocate(descriptor(), 0, offset, bytes) != 0) {
    if (errno != EINTR) {
      throw_errno(
          c10::str("cannot allocate ", bytes, " bytes of shared memory"));
    }
  }
}

std::shared_ptr<Mapping> Segment::map(std::int64_t offset, std::int64_t bytes) {
  const std::lock_guard lock(mutex_);
  std::erase_if(mappings_,
                [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<Mapping> mapping = mappings_[offset].lock();
  if (!mapping || mapping->bytes() != bytes) {
    mappings_[offset] = mapping =
        std::make_shared<Mapping>(descriptor(), offset, bytes);
  }
  return mapping;
}

void Segment::mark_alive(int rank) const {
  struct flock mark = mark_of(rank);
  if (fcntl(descriptor(), F_SETLK, &mark) != 0) {
    throw_errno("cannot lock shared memory");
  }
}

bool Segment::is_alive(int rank) const {
  struct flock mark = mark_of(rank);
  return fcntl(descriptor(), F_GETLK, &mark) != 0 || mark.l_type != F_UNLCK;
}

}  // namespace costep::detail
