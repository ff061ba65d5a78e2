#include "costep/elastic/deferred_stop.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <mutex>

namespace costep::elastic::detail {
namespace {

std::mutex deferring;
int deferrers = 0;
std::atomic<pid_t> deferring_process = 0;
std::atomic<int> pending_signal = 0;

void defer(int signal) {
  if (getpid() == deferring_process) {
    pending_signal = signal;
  } else {  // a forked child, such as a data loader's
    std::signal(signal, SIG_DFL);
    std::raise(signal);
  }
}

void replace_handlers(sighandler_t old, sighandler_t handler) {
  for (const int signal : {SIGTERM, SIGINT}) {
    struct sigaction action{};
    if (sigaction(signal, nullptr, &action) == 0 && action.sa_handler == old) {
      action.sa_handler = handler;
      // A second Ctrl-C does not wait. SIGTERM often comes twice, from a
      // scheduler and from the launcher under it.
      action.sa_flags =
          SA_RESTART | static_cast<int>(signal == SIGINT ? SA_RESETHAND : 0);
      sigaction(signal, &action, nullptr);
    }
  }
}

}  // namespace

DeferredStop::DeferredStop() {
  const std::scoped_lock lock(deferring);
  ++deferrers;
  deferring_process = getpid();
  replace_handlers(SIG_DFL, defer);
}

DeferredStop::~DeferredStop() {
  const std::scoped_lock lock(deferring);
  if (--deferrers == 0) {
    replace_handlers(defer, SIG_DFL);
    if (const int signal = pending_signal.exchange(0)) {
      std::raise(signal);
    }
  }
}

bool DeferredStop::is_pending() { return pending_signal != 0; }

}  // namespace costep::elastic::detail
