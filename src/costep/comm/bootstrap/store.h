#pragma once

#include <c10/util/FunctionRef.h>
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

/// The error of `rank`, which has waited in vain for the `missing` to join.
CommError late_ranks(int rank, int size, std::span<const int> missing,
                     const Deadline& deadline);

/// Polls `ready`, since a wait inside c10d could not be interrupted. Returns
/// false if the deadline passes first.
bool poll_until(c10::function_ref<bool()> ready, Deadline& deadline);

/// A handle to a c10d store whose calls have a deadline and can be interrupted,
/// and whose failures are CommErrors. It keeps c10d's heavy headers out of its
/// users.
class Store {
 public:
  explicit Store(const c10::intrusive_ptr<c10d::Store>& store);

  /// A new store for the threads of this process.
  static Store in_memory();

  /// The store in a local file that all ranks can open.
  static Store file(const std::string& path);

  /// The store at an absolute path, or the one served at "HOST:PORT".
  static Store at(const std::string& address, Deadline& deadline);

  /// These make a store that lasts as long as this process, and return its
  /// address. The first is for this host alone.
  static std::string new_file();
  static std::string new_server();

  /// The store served at `host`, by this process if `serve`.
  static Store tcp(const std::string& host, int port, bool serve,
                   Deadline& deadline);

  /// A view in which every key starts with `prefix`.
  Store under(const std::string& prefix) const;

  void set(const std::string& key, const std::string& value,
           Deadline& deadline) const;

  /// Sets a key unless it has a value, and returns the value that it has then.
  std::string claim(const std::string& key, const std::string& value,
                    Deadline& deadline) const;

  /// The value of a key, if it has one now.
  std::optional<std::string> peek(const std::string& key,
                                  Deadline& deadline) const;

  /// Waits for a key. Returns nothing if the deadline passes first.
  std::optional<std::string> get(const std::string& key,
                                 Deadline& deadline) const;

  /// The same two for several keys, in one request where the store allows.
  void set_all(const std::vector<std::string>& keys, const std::string& value,
               Deadline& deadline) const;
  std::optional<std::vector<std::string>> get_all(
      const std::vector<std::string>& keys, Deadline& deadline) const;

  /// Publishes this rank's `value` under `topic`, and returns every rank's.
  /// Rank 0 collects them for all, so a rank's requests do not grow with
  /// `size`.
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
