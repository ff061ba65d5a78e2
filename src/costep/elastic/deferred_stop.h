#pragma once

namespace costep::elastic::detail {

/// While one of these lives, SIGTERM and SIGINT wait if they would have ended
/// the process. The last one to go lets them do that. A signal that the program
/// handles itself is left alone, as Python's SIGINT is.
class DeferredStop {
 public:
  DeferredStop();
  DeferredStop(const DeferredStop&) = delete;
  DeferredStop& operator=(const DeferredStop&) = delete;
  ~DeferredStop();

  /// Whether such a signal is waiting.
  static bool is_pending();
};

}  // namespace costep::elastic::detail
