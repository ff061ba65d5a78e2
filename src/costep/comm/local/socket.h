#pragma once

// Unix sockets in the abstract namespace, which leave no file behind. They have
// no permissions either, so both ends check that the other is the same user.
// Nothing here blocks.

#include <string>

#include "costep/base/descriptor.h"

namespace costep::detail {

/// A listening socket with an unguessable name.
class Listener {
 public:
  Listener();

  const std::string& name() const { return name_; }
  int descriptor() const { return socket_.get(); }

  /// The next waiting connection from this user, if there is one.
  Descriptor accept() const;

 private:
  std::string name_;
  Descriptor socket_;
};

/// Connects to a Listener of this user.
Descriptor connect_to(const std::string& name);

/// Sends a copy of the descriptor `passed`.
void send_descriptor(const Descriptor& socket, int passed);

/// The descriptor that has arrived, if one has.
Descriptor receive_descriptor(const Descriptor& socket);

}  // namespace costep::detail
