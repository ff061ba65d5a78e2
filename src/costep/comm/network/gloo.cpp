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
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/ProcessGroupGloo.hpp>

#include <csignal>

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
class AddressBook final : public c10d::HashStore {
 public:
  using Exchange = std::function<std::vector<std::string>(const std::string&)>;

  Exchange exchange;         ///< while connecting
  std::exception_ptr error;  ///< which Gloo would reword

  void set(const std::string& key,
           const std::vector<std::uint8_t>& value) override try {
    const std::string own =
        key + '\n' + std::string(value.begin(), value.end());
    for (const std::string& entry :
         exchange ? exchange(own) : std::vector{own}) {
      const auto end = std::ranges::find(entry, '\n');
      HashStore::set({entry.begin(), end}, {end + 1, entry.end()});
    }
  } catch (...) {
    error = std::current_exception();
    throw;
  }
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

}  // namespace

std::unique_ptr<NetworkBackend> connect_gloo(const Store& store, int rank,
                                             int size,
                                             const std::string& address,
                                             std::chrono::milliseconds timeout,
                                             Deadline& deadline) {
  survive_broken_pipes();
  const auto book = c10::make_intrusive<AddressBook>();
  book->exchange = [&, round = 0](const std::string& own) mutable {
    return store.exchange(std::to_string(round++), rank, size, own, deadline);
  };
  using Gloo = c10d::ProcessGroupGloo;
  const auto group =
      c10::make_intrusive<c10d::ProcessGroup>(store.unwrap(), rank, size);
  try {
    // The ranks are all here, but a short timeout is no reason to fail a
    // connection that is merely slow. Each call brings its own.
    const auto limit = std::clamp<std::chrono::milliseconds>(
        c10d_timeout(timeout), std::chrono::seconds(30),
        std::chrono::minutes(5));
    const auto options = Gloo::Options::create(limit);
    // One device, so that closing one context closes all connections.
    const std::string names = variable("GLOO_SOCKET_IFNAME");
    options->devices = {names.empty() ? Gloo::createDeviceForHostname(address)
                                      : Gloo::createDeviceForInterface(
                                            names.substr(0, names.find(',')))};
    options->threads = 1;
    group->setBackend(at::kCPU, c10d::ProcessGroup::GLOO,
                      c10::make_intrusive<Gloo>(book, rank, size, options));
    group->setDefaultBackend(c10d::ProcessGroup::GLOO);
    book->exchange = nullptr;
  } catch (const std::exception&) {
    if (book->error) {
      std::rethrow_exception(book->error);
    }
    throw CommError(c10::str("rank ", rank,
                             " cannot connect through Gloo from ", address,
                             " (GLOO_SOCKET_IFNAME picks another interface): ",
                             first_line_of(std::current_exception())));
  }
  return std::make_unique<C10dBackend>(group, /*own_gloo=*/true);
}

}  // namespace costep::detail
