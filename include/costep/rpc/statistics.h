#pragma once

#include <cstdint>
#include <tuple>

namespace costep::rpc {

/// What a worker holds at one moment. All return to zero when it is unused.
struct Statistics {
  int64_t owned_references = 0;     ///< Values that it keeps for references.
  int64_t borrowed_references = 0;  ///< References to other workers' values.
  int64_t contexts = 0;             ///< Autograd contexts.
  int64_t pending_calls = 0;        ///< Its calls that have had no answer.

  auto fields() {
    return std::tie(owned_references, borrowed_references, contexts,
                    pending_calls);
  }
  bool operator==(const Statistics&) const = default;
};

}  // namespace costep::rpc
