#include "costep/comm/bootstrap/store.h"

#include <sys/mman.h>
#include <sys/stat.h>
#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <charconv>
#include <cstring>
#include <thread>

#include "costep/base/abandonable.h"
#include "costep/comm/bootstrap/host.h"
#include "costep/comm/bootstrap/log_store.h"
#include "costep/error.h"

namespace costep::detail {
namespace {

template <class Action>
auto guarded(const Action& action) {
  try {
    return action();
  } catch (const c10::Error& error) {
    throw CommError(c10::str("the rendezvous store failed: ",
                             error.what_without_backtrace()));
  }
}

/// c10d waits without limit for a frozen process that serves a store, or that
/// holds its file's lock.
template <class Action>
auto bounded(Action action, Deadline& deadline) {
  Abandonable<decltype(action())> call(
      [action = std::move(action)] { return guarded(action); });
  // A healthy store gets time to answer even when the deadline has passed.
  call.ends_within(std::chrono::seconds(1));
  while (!call.ends_within(Deadline::kSlice)) {
    if (deadline.expired()) {
      throw CommError(c10::str(
          "the rendezvous store has not answered after ", deadline.seconds(),
          " s; the process that serves or locks it may be frozen"));
    }
  }
  return call.take();
}

c10::intrusive_ptr<c10d::Store> innermost(
    const c10::intrusive_ptr<c10d::Store>& store) {
  auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get());
  return prefixed != nullptr ? prefixed->getUnderlyingNonPrefixStore() : store;
}

// A list of values lies in *pages*, since a TCP store limits the length of one.
// A page's key is the number of its first value, and each value follows its
// length and a colon.

void write_pages(const Store& store, const std::vector<std::string>& values,
                 Deadline& deadline) {
  constexpr std::size_t kPageBytes = 1 << 20;
  for (std::size_t next = 0; next < values.size();) {
    const std::string key = std::to_string(next);
    std::string page;
    for (; next < values.size() && page.size() < kPageBytes; ++next) {
      page += std::to_string(values[next].size()) + ":" + values[next];
    }
    store.set(key, page, deadline);
  }
}

std::optional<std::vector<std::string>> read_pages(const Store& store,
                                                   int count,
                                                   Deadline& deadline) {
  std::vector<std::string> values;
  while (std::ssize(values) < count) {
    const auto page = store.get(std::to_string(values.size()), deadline);
    if (!page) {
      return std::nullopt;
    }
    for (std::size_t at = 0; at < page->size(); at += values.back().size()) {
      const std::size_t colon = page->find(':', at);
      const std::size_t length = std::stoul(page->substr(at, colon - at));
      values.push_back(page->substr(at = colon + 1, length));
    }
  }
  return values;
}

}  // namespace

bool poll_until(c10::function_ref<bool()> ready, Deadline& deadline) {
  // Each look is a request to a store that all ranks share, so they thin out.
  constexpr std::chrono::microseconds kShortest(200);
  constexpr std::chrono::milliseconds kLongest(200);
  for (const Clock::time_point start = Clock::now(); !ready();) {
    Clock::duration pause = std::clamp<Clock::duration>(
        (Clock::now() - start) / 4, kShortest, kLongest);
    try {
      for (; pause.count() > 0; pause -= Deadline::kSlice) {
        if (deadline.expired()) {
          return ready();
        }
        std::this_thread::sleep_for(
            std::min<Clock::duration>(pause, Deadline::kSlice));
      }
    } catch (const CommError&) {
      // A peer may have done its part and left since the last look.
      if (!ready()) {
        throw;
      }
    }
  }
  return true;
}

CommError late_ranks(int rank, int size, std::span<const int> missing,
                     const Deadline& deadline) {
  return CommError(c10::str("rank ", rank, " of ", size, " waited ",
                            deadline.seconds(), " s for ", name_ranks(missing),
                            " to join"));
}

std::string name_ranks(std::span<const int> ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t i = 0; i < ranks.size(); ++i) {
    if (i > 0) {
      text += i + 1 == ranks.size() ? " and " : ", ";
    }
    text += std::to_string(ranks[i]);
  }
  return text;
}

Store::Store(const c10::intrusive_ptr<c10d::Store>& store)
    : store_(store.get(), [store](c10d::Store*) {}) {
  if (!store) {
    refuse("the rendezvous store is null");
  }
}

template <class Action>
auto Store::call(Action action, Deadline& deadline) const {
  const auto bound = [store = store_, action = std::move(action)] {
    return action(*store);
  };
  const auto inner = innermost(unwrap());
  // Any other never blocks, or is the user's and perhaps tied to its thread.
  return dynamic_cast<c10d::TCPStore*>(inner.get()) != nullptr ||
                 dynamic_cast<c10d::FileStore*>(inner.get()) != nullptr
             ? bounded(bound, deadline)
             : guarded(bound);
}

Store Store::in_memory() {
  return Store(c10::make_intrusive<c10d::HashStore>());
}

Store Store::file(const std::string& path) {
  return guarded([&] { return Store(open_log_store(path)); });
}

Store Store::at(const std::string& address, Deadline& deadline) {
  if (address.starts_with('/')) {
    return file(address);
  }
  const std::size_t colon = address.rfind(':');
  const char* const end = address.data() + address.size();
  std::uint16_t port = 0;
  if (colon == 0 || colon == std::string::npos ||
      std::from_chars(address.data() + colon + 1, end, port).ptr != end ||
      port == 0) {
    refuse("the address of a store is HOST:PORT, but this is '", address, "'");
  }
  return tcp(address.substr(0, colon), port, /*serve=*/false, deadline);
}

std::string Store::new_file() {
  const int file = memfd_create("costep-store", MFD_CLOEXEC);
  if (file < 0 || fchmod(file, S_IRUSR | S_IWUSR) != 0) {
    throw CommError(c10::str("cannot create a store: ", std::strerror(errno)));
  }
  return c10::str("/proc/", getpid(), "/fd/", file);
}

std::string Store::new_server() {
  return guarded([] {
    const auto* server =
        c10::make_intrusive<c10d::TCPStore>(
            kLoopback,
            c10d::TCPStoreOptions{
                .port = 0, .isServer = true, .waitWorkers = false})
            .release();
    return c10::str(host_name(), ":", server->getPort());
  });
}

Store Store::tcp(const std::string& host, int port, bool serve,
                 Deadline& deadline) {
  if (!serve &&
      !poll_until([&] { return accepts_connections(host, port); }, deadline)) {
    throw CommError(c10::str(
        "nothing answered at ", host, ":", port, " within ", deadline.seconds(),
        " s; check MASTER_ADDR and MASTER_PORT, and that rank 0 has started"));
  }
  c10d::TCPStoreOptions options{.port = static_cast<std::uint16_t>(port),
                                .isServer = serve,
                                .waitWorkers = false,
                                .multiTenant = true};
  if (deadline.seconds() > 0) {
    options.timeout = std::chrono::ceil<std::chrono::milliseconds>(
        std::chrono::duration<double>(deadline.seconds()));
  }
  const auto store = bounded(
      [=] { return c10::make_intrusive<c10d::TCPStore>(host, options); },
      deadline);
  if (serve) {
    // The server runs until the process ends, and later stores share it.
    // Otherwise a rank that meets again could reach it just before it closed.
    c10::raw::intrusive_ptr::incref(store.get());
  }
  return Store(store);
}

Store Store::under(const std::string& prefix) const {
  return Store(c10::make_intrusive<c10d::PrefixStore>(prefix, unwrap()));
}

void Store::set(const std::string& key, const std::string& value,
                Deadline& deadline) const {
  call([key, value](auto& store) { store.set(key, value); }, deadline);
}

std::string Store::claim(const std::string& key, const std::string& value,
                         Deadline& deadline) const {
  return call(
      [key, value](auto& store) { return store.compareSet(key, "", value); },
      deadline);
}

std::optional<std::string> Store::peek(const std::string& key,
                                       Deadline& deadline) const {
  const auto look = [key](auto& store) -> std::optional<std::string> {
    if (!store.check({key})) {
      return std::nullopt;
    }
    return store.get_to_str(key);
  };
  return call(look, deadline);
}

std::optional<std::string> Store::get(const std::string& key,
                                      Deadline& deadline) const {
  std::optional<std::string> value;
  poll_until([&] { return (value = peek(key, deadline)).has_value(); },
             deadline);
  return value;
}

void Store::set_all(const std::vector<std::string>& keys,
                    const std::string& value, Deadline& deadline) const {
  const std::vector values(
      keys.size(), std::vector<std::uint8_t>(value.begin(), value.end()));
  call([keys, values](auto& store) { store.multiSet(keys, values); }, deadline);
}

std::optional<std::vector<std::string>> Store::get_all(
    const std::vector<std::string>& keys, Deadline& deadline) const {
  const auto check = [keys](auto& store) { return store.check(keys); };
  if (!poll_until([&] { return call(check, deadline); }, deadline)) {
    return std::nullopt;
  }
  std::vector<std::string> values;
  for (const auto& bytes :
       call([keys](auto& store) { return store.multiGet(keys); }, deadline)) {
    values.emplace_back(bytes.begin(), bytes.end());
  }
  return values;
}

std::vector<std::string> Store::exchange(const std::string& topic, int rank,
                                         int size, const std::string& value,
                                         Deadline& deadline) const {
  std::vector<std::string> keys;
  keys.reserve(size);
  for (int peer = 0; peer < size; ++peer) {
    keys.push_back(c10::str(topic, "/", peer));
  }
  set(keys[rank], value, deadline);
  const Store pages = under(topic + "/all");
  const auto values =
      rank == 0 ? get_all(keys, deadline) : read_pages(pages, size, deadline);
  if (values) {
    if (rank == 0) {
      write_pages(pages, *values, deadline);
    }
    return *values;
  }
  std::vector<int> missing;
  for (int peer = 0; peer < size; ++peer) {
    if (!peek(keys[peer], deadline)) {
      missing.push_back(peer);
    }
  }
  throw late_ranks(rank, size, missing.empty() ? std::vector{0} : missing,
                   deadline);
}

std::string Store::host() const {
  const auto store = innermost(unwrap());
  const auto* tcp = dynamic_cast<c10d::TCPStore*>(store.get());
  return tcp != nullptr ? tcp->getHost() : "";
}

c10::intrusive_ptr<c10d::Store> Store::unwrap() const {
  return c10::intrusive_ptr<c10d::Store>::reclaim_copy(store_.get());
}

}  // namespace costep::detail
