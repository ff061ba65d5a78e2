#pragma once

#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "costep/error.h"

namespace costep::detail {

/// Throws a CommError that gives errno as the reason for `what`.
[[noreturn]] inline void throw_errno(const std::string& what) {
  throw CommError(what + ": " + std::generic_category().message(errno));
}

/// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept
      : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() {
    if (number_ >= 0) {
      close(number_);
    }
  }

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

}  // namespace costep::detail
