#pragma once

#include "costep/comm/bootstrap/store.h"

namespace costep::detail {

struct Meeting {
  Store store;        ///< a view that nobody has used
  std::string token;  ///< random, and alike on all ranks
};

/// Waits until all `size` ranks have called this. It does not matter what
/// earlier meetings have left in `store`, finished or not.
Meeting meet(const Store& store, int rank, int size, Deadline& deadline);

}  // namespace costep::detail
