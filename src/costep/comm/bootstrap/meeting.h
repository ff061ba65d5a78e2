#pragma once

#include "costep/comm/bootstrap/store.h"

namespace costep::detail {

/// Waits until all `size` ranks have called this, and gives them a view of
/// `store` that nobody has used. It does not matter what earlier meetings have
/// left there, finished or not.
Store meet(const Store& store, int rank, int size, Deadline& deadline);

}  // namespace costep::detail
