#include "costep/comm/store.h"

#include <torch/csrc/distributed/c10d/FileStore.hpp>
#include <torch/csrc/distributed/c10d/HashStore.hpp>
#include <torch/csrc/distributed/c10d/PrefixStore.hpp>
#include <torch/csrc/distributed/c10d/TCPStore.hpp>

#include <thread>

#include "costep/comm/host.h"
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

/// Polls `ready`, since a wait inside c10d could not be interrupted.
template <class Ready>
bool poll(const Ready& ready, Deadline& deadline) {
  while (!ready()) {
    try {
      if (deadline.expired()) {
        return false;
      }
    } catch (const CommError&) {
      // A peer may have done its part and left since the last look.
      if (!ready()) {
        throw;
      }
    }
    std::this_thread::sleep_for(std::clamp<Clock::duration>(
        deadline.elapsed() / 8, std::chrono::microseconds(100),
        Deadline::kSlice));
  }
  return true;
}

}  // namespace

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

Store Store::in_memory() {
  return Store(c10::make_intrusive<c10d::HashStore>());
}

Store Store::file(const std::string& path) {
  return guarded(
      [&] { return Store(c10::make_intrusive<c10d::FileStore>(path, -1)); });
}

Store Store::tcp(const std::string& host, int port, bool serve,
                 Deadline& deadline) {
  if (!serve &&
      !poll([&] { return accepts_connections(host, port); }, deadline)) {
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
  const auto store = guarded(
      [&] { return c10::make_intrusive<c10d::TCPStore>(host, options); });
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

Store Store::fresh(const std::string& name, int rank) const {
  const auto count =
      guarded([&] { return store_->add(c10::str(name, "/uses/", rank), 1); });
  return under(c10::str(name, "/", count));
}

void Store::set(const std::string& key, const std::string& value) const {
  guarded([&] { store_->set(key, value); });
}

std::optional<std::string> Store::get(const std::string& key,
                                      Deadline& deadline) const {
  if (!poll([&] { return guarded([&] { return store_->check({key}); }); },
            deadline)) {
    return std::nullopt;
  }
  return guarded([&] { return store_->get_to_str(key); });
}

std::vector<std::string> Store::exchange(const std::string& topic, int rank,
                                         int size, const std::string& value,
                                         Deadline& deadline) const {
  set(c10::str(topic, "/", rank), value);
  std::vector<std::string> values;
  std::vector<int> missing;
  for (int peer = 0; peer < size; ++peer) {
    if (auto found = get(c10::str(topic, "/", peer), deadline)) {
      values.push_back(std::move(*found));
    } else {
      missing.push_back(peer);
    }
  }
  if (!missing.empty()) {
    throw CommError(c10::str("rank ", rank, " of ", size, " waited ",
                             deadline.seconds(), " s for ", name_ranks(missing),
                             " to join"));
  }
  return values;
}

std::string Store::host() const {
  c10::intrusive_ptr<c10d::Store> store = unwrap();
  if (auto* prefixed = dynamic_cast<c10d::PrefixStore*>(store.get())) {
    store = prefixed->getUnderlyingNonPrefixStore();
  }
  const auto* tcp = dynamic_cast<c10d::TCPStore*>(store.get());
  return tcp != nullptr ? tcp->getHost() : "";
}

c10::intrusive_ptr<c10d::Store> Store::unwrap() const {
  return c10::intrusive_ptr<c10d::Store>::reclaim_copy(store_.get());
}

}  // namespace costep::detail
