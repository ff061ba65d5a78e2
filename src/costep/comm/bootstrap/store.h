#pragma once

#include <c10/util/intrusive_ptr.h>

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "costep/base/deadline.h"

namespace c10d {
class Store;
}

namespace costep::detail {

/// "rank 2" or "ranks 1, 2 and 5".
std::string name_ranks(std::span<const int> ranks);

/// A handle to a c10d store whose calls have a deadline and can be interrupted,
/// and whose failures are CommErrors. It keeps c10d's heavy headers out of its
/// users.
class Store {
 public:
  explicit Store(const c10::intrusive_ptr<c10d::Store>& store);

  /// A new store for the threads of this process.
  static Store in_memory();

  /// The store in a file that all ranks can open.
  static Store file(const std::string& path, Deadline& deadline);

  /// The store served at `host`, by this process if `serve`.
  static Store tcp(const std::string& host, int port, bool serve,
                   Deadline& deadline);

  /// A view in which every key starts with `prefix`.
  Store under(const std::string& prefix) const;

  /// A view under `name` that is new at each call. Ranks that call this equally
  /// often get the same view.
  Store fresh(const std::string& name, int rank, Deadline& deadline) const;

  void set(const std::string& key, const std::string& value,
           Deadline& deadline) const;

  /// Waits for a key. Returns nothing if the deadline passes first.
  std::optional<std::string> get(const std::string& key,
                                 Deadline& deadline) const;

  /// Publishes this rank's `value` under `topic`, and returns every rank's.
  std::vector<std::string> exchange(const std::string& topic, int rank,
                                    int size, const std::string& value,
                                    Deadline& deadline) const;

  /// The host that serves a TCP store; empty for other stores.
  std::string host() const;

  c10::intrusive_ptr<c10d::Store> unwrap() const;

 private:
  /// Returns `action(store)`, which must own all else that it uses.
  template <class Action>
  auto call(Action action, Deadline& deadline) const;

  std::shared_ptr<c10d::Store> store_;
};

}  // namespace costep::detail
