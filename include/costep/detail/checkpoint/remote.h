#pragma once

// An object on another worker is saved and loaded there, through a file system
// that the workers share. Requests and replies are strings, so that any kind of
// call can carry them, and no tensor travels.

#include <functional>
#include <string>

#include "costep/checkpoint/entry.h"

namespace costep::checkpoint::detail {

/// A step of a load that has been read and checked, but not yet taken. `undo`
/// must work after an `apply` that threw half-way.
struct Change {
  std::function<void()> apply;
  std::function<void()> undo;
};

/// `save` has the owner call serve_save(), and `prepare` serve_load().
PartPtr remote_part(std::function<std::string(const std::string& request)> save,
                    std::function<Change(const std::string& request)> prepare);

/// Writes one file, with a part for each path of the request. Returns the
/// reply.
std::string serve_save(const std::vector<PartPtr>& parts,
                       const std::string& request);

/// Reads and checks a node of the request for each part.
Change serve_load(const std::vector<PartPtr>& parts,
                  const std::string& request);

/// The values of a request's nodes.
Value::List serve_read(const std::string& request);

}  // namespace costep::checkpoint::detail
