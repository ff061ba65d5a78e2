// Creates Gloo groups from C++.

#include <chrono>
#include <memory>
#include <string>
#include <vector>

// LibTorch exports ProcessGroupGloo, but its usual packages ship none of the
// Gloo headers that it includes. There, the build makes empty files by those
// names, and these declarations are all that the class needs of them.
#ifdef COSTEP_GLOO_STAND_INS
namespace gloo {
class Context {
 public:
  void setTimeout(std::chrono::milliseconds timeout);
};
namespace transport {
class Device;
class UnboundBuffer {
 public:
  virtual ~UnboundBuffer();
};
}  // namespace transport
namespace rendezvous {
class Store {
 public:
  virtual ~Store();
  virtual void set(const std::string&, const std::vector<char>&) = 0;
  virtual std::vector<char> get(const std::string&) = 0;
  virtual void wait(const std::vector<std::string>&) = 0;
  virtual void wait(const std::vector<std::string>&,
                    const std::chrono::milliseconds&) = 0;
};
}  // namespace rendezvous
}  // namespace gloo
#endif

#define USE_C10D_GLOO
#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <csignal>

#include "costep/base/abandonable.h"
#include "costep/base/environment.h"
#include "costep/comm/group_state.h"
#include "costep/comm/network/backends.h"
#include "costep/comm/network/c10d_backend.h"
#include "costep/error.h"

namespace costep::detail {
namespace {

/// The store through which Gloo connects. Each rank sets one key there, and
/// then asks for every other rank's, which would be N squared requests. So to
/// set a key exchanges it with all ranks, and the answers are then in memory.
///
/// Gloo connects on a thread of its own, and the caller makes the exchanges.
class AddressBook final : public c10d::HashStore {
 public:
  using Entries = std::vector<std::string>;

  void set(const std::string& key,
           const std::vector<std::uint8_t>& value) override {
    for (const std::string& entry :
         ask(key + '\n' + std::string(value.begin(), value.end())).get()) {
      const auto end = std::ranges::find(entry, '\n');
      HashStore::set({entry.begin(), end}, {end + 1, entry.end()});
    }
  }

  /// Answers Gloo's request, if there is one.
  void serve(const std::function<Entries(const std::string&)>& exchange) {
    const std::scoped_lock lock(guard_);
    if (auto request = std::exchange(request_, {})) {
      request->second.set_value(exchange(request->first));
    }
  }

  /// Fails an open request. Later keys stay on this rank.
  void close() {
    const std::scoped_lock lock(guard_);
    is_closed_ = true;
    request_.reset();
  }

 private:
  std::future<Entries> ask(const std::string& own) {
    const std::scoped_lock lock(guard_);
    std::promise<Entries> answer;
    std::future<Entries> future = answer.get_future();
    if (is_closed_) {
      answer.set_value({own});
    } else {
      request_.emplace(own, std::move(answer));
    }
    return future;
  }

  std::mutex guard_;
  std::optional<std::pair<std::string, std::promise<Entries>>> request_;
  bool is_closed_ = false;
};

/// Gloo writes to its sockets from any thread, and without MSG_NOSIGNAL. So a
/// peer that has left would end this process, where it should cause an error.
/// Unlike SIG_IGN, a handler is not passed on to other programs.
void survive_broken_pipes() {
  struct sigaction action{};
  if (sigaction(SIGPIPE, nullptr, &action) == 0 &&
      action.sa_handler == SIG_DFL) {
    action.sa_handler = [](int) {};
    action.sa_flags = SA_RESTART;
    sigaction(SIGPIPE, &action, nullptr);
  }
}

using Gloo = c10d::ProcessGroupGloo;

/// The ranks are all here, so a short timeout is no reason to fail a connection
/// that is merely slow. Each call brings its own.
constexpr std::chrono::seconds kLeastPatience(30);

std::string cannot_connect(int rank, const std::string& address,
                           const std::string& cause) {
  return c10::str("rank ", rank, " cannot connect through Gloo from ", address,
                  " (GLOO_SOCKET_IFNAME picks another interface): ", cause);
}

c10::intrusive_ptr<Gloo> make_gloo(const c10::intrusive_ptr<AddressBook>& book,
                                   int rank, int size,
                                   const std::string& address,
                                   std::chrono::milliseconds timeout) try {
  const auto options = Gloo::Options::create(timeout);
  // One device, so that closing one context closes all connections.
  const std::string names = variable("GLOO_SOCKET_IFNAME");
  options->devices = {names.empty() ? Gloo::createDeviceForHostname(address)
                                    : Gloo::createDeviceForInterface(
                                          names.substr(0, names.find(',')))};
  options->threads = 1;
  return c10::make_intrusive<Gloo>(book, rank, size, options);
} catch (const std::exception&) {
  throw CommError(
      cannot_connect(rank, address, first_line_of(std::current_exception())));
}

}  // namespace

// Gloo waits for a dead peer several times as long as its timeout, and cannot
// be interrupted.
std::unique_ptr<NetworkBackend> connect_gloo(const Store& store, int rank,
                                             int size,
                                             const std::string& address,
                                             std::chrono::milliseconds timeout,
                                             Deadline& deadline) {
  survive_broken_pipes();
  const auto book = c10::make_intrusive<AddressBook>();
  const auto close = c10::make_scope_exit([&] { book->close(); });
  const auto patience = std::clamp<std::chrono::milliseconds>(
      c10d_timeout(timeout), kLeastPatience, std::chrono::minutes(5));
  Abandonable<c10::intrusive_ptr<Gloo>> gloo(
      [=] { return make_gloo(book, rank, size, address, patience); });
  Clock::time_point met = Clock::now();
  for (int round = 0; !gloo.ends_within(std::chrono::milliseconds(1));) {
    book->serve([&](const std::string& own) {
      auto all =
          store.exchange(std::to_string(round++), rank, size, own, deadline);
      met = Clock::now();
      return all;
    });
    try {
      deadline.expired();  // for the interrupt
    } catch (const CommError&) {
      // A peer may have connected, and left since.
      if (!gloo.ends_within(std::chrono::milliseconds(200))) {
        throw;
      }
    }
    if (Clock::now() - met > patience) {
      throw CommError(cannot_connect(rank, address,
                                     c10::str("a peer has not answered after ",
                                              patience.count() / 1000, " s")));
    }
  }
  const c10::intrusive_ptr<Gloo> backend = gloo.take();
  const auto group =
      c10::make_intrusive<c10d::ProcessGroup>(store.unwrap(), rank, size);
  group->setBackend(at::kCPU, c10d::ProcessGroup::GLOO, backend);
  group->setDefaultBackend(c10d::ProcessGroup::GLOO);
  return std::make_unique<C10dBackend>(group, /*own_gloo=*/true);
}

}  // namespace costep::detail
