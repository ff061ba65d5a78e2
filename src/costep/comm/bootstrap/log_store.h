#pragma once

#include <c10/util/intrusive_ptr.h>

#include <string>

namespace c10d {
class Store;
}

namespace costep::detail {

/// The store in a local file that all ranks can open. Unlike c10d's FileStore
/// it takes no lock, so a frozen process holds up no other.
c10::intrusive_ptr<c10d::Store> open_log_store(const std::string& path);

}  // namespace costep::detail
