#pragma once

// Apart from error.h, because the parsers that throw it need no LibTorch.

#include <stdexcept>

namespace costep {

/// The base class of every exception of costep's.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace costep
