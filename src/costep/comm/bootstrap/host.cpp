#include "costep/comm/bootstrap/host.h"

#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <memory>

#include "costep/base/descriptor.h"
#include "costep/error.h"

namespace costep::detail {
namespace {

std::string kernel_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return c10::str(host_name(), ":", boot);
}

ino_t namespace_of(const char* path) {
  struct stat status{};
  stat(path, &status);
  return status.st_ino;
}

std::string network_identity() {
  return c10::str(kernel_identity(), ":",
                  namespace_of("/proc/thread-self/ns/net"), ":");
}

auto resolve(const std::string& host, int port, int type) {
  const addrinfo hints{.ai_socktype = type};
  addrinfo* found = nullptr;
  if (getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found) !=
      0) {
    found = nullptr;  // the name may resolve later
  }
  return std::unique_ptr<addrinfo, void (*)(addrinfo*)>(found, freeaddrinfo);
}

std::string numeric(const sockaddr* address, socklen_t length) {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(address, length, text.data(), text.size(), nullptr, 0,
              NI_NUMERICHOST);
  return text.data();
}

/// Connecting a datagram socket picks a route and sends nothing.
std::string routed_address(const std::string& master) {
  const auto targets = resolve(master, 1, SOCK_DGRAM);
  for (const addrinfo* to = targets.get(); to != nullptr; to = to->ai_next) {
    const Descriptor probe(socket(to->ai_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    sockaddr_storage storage{};
    auto* own = reinterpret_cast<sockaddr*>(&storage);
    socklen_t length = sizeof storage;
    if (connect(probe.get(), to->ai_addr, to->ai_addrlen) == 0 &&
        getsockname(probe.get(), own, &length) == 0) {
      std::string address = numeric(own, length);
      if (!address.starts_with("127.") && address != "::1" &&
          !address.starts_with("fe80")) {
        return address;
      }
    }
  }
  return "";
}

}  // namespace

std::string host_identity() { return c10::str(network_identity(), geteuid()); }

bool shares_loopback(std::string_view text) {
  return text.starts_with(network_identity());
}

std::string pid_namespace() {
  std::error_code unknown;
  return std::filesystem::read_symlink("/proc/self/ns/pid", unknown);
}

std::string host_name() {
  std::array<char, 256> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string process_identity() {
  return c10::str(kernel_identity(), ":", namespace_of("/proc/self/ns/pid"),
                  ":", getpid());
}

std::string address_towards(const std::string& master) {
  std::string address = master.empty() ? "" : routed_address(master);
  ifaddrs* interfaces = nullptr;
  if (address.empty() && getifaddrs(&interfaces) == 0) {
    for (const ifaddrs* it = interfaces; it != nullptr && address.empty();
         it = it->ifa_next) {
      if (it->ifa_addr != nullptr && it->ifa_addr->sa_family == AF_INET &&
          (it->ifa_flags & (IFF_RUNNING | IFF_LOOPBACK)) == IFF_RUNNING) {
        address = numeric(it->ifa_addr, sizeof(sockaddr_in));
      }
    }
    freeifaddrs(interfaces);
  }
  return address.empty() ? kLoopback : address;
}

bool accepts_connections(const std::string& host, int port) {
  const auto targets = resolve(host, port, SOCK_STREAM);
  for (const addrinfo* to = targets.get(); to != nullptr; to = to->ai_next) {
    const Descriptor probe(
        socket(to->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (connect(probe.get(), to->ai_addr, to->ai_addrlen) == 0 ||
        errno == EINPROGRESS) {
      pollfd watched{probe.get(), POLLOUT};
      if (poll(&watched, 1, 500) == 1 && watched.revents == POLLOUT) {
        return true;
      }
    }
  }
  return false;
}

}  // namespace costep::detail
