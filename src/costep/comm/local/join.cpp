// The first rank of a host creates the segment, and hands it to the others in
// three steps. After each, all ranks exchange their results through the store,
// so that one rank's error is every rank's.
//
//   listening  Each rank in another process opens a Unix socket.
//   passed     The first rank sends the segment's descriptor to each socket. A
//              thread of its own process gets a Ticket instead.
//   mapped     Each rank maps the segment.

#include "costep/comm/local/join.h"

#include "costep/comm/local/local_backend.h"
#include "costep/comm/local/socket.h"

namespace costep::detail {
namespace {

/// How a thread gets the very Segment object of the first rank, and with it the
/// same addresses. The taker deletes it; if none comes, only this is lost.
struct Ticket {
  std::weak_ptr<Segment> segment;
  /// Orders the two threads, as sanitizers cannot see the store do.
  std::atomic<bool> issued;
};

std::string issue_ticket(const std::shared_ptr<Segment>& segment) {
  auto* ticket = new Ticket{segment};
  ticket->issued = true;
  return std::to_string(reinterpret_cast<std::intptr_t>(ticket));
}

std::shared_ptr<Segment> redeem_ticket(const std::string& text) {
  const std::unique_ptr<Ticket> ticket(
      kernels::displace<Ticket>(nullptr, std::stoll(text)));
  return ticket->issued ? ticket->segment.lock() : nullptr;
}

std::shared_ptr<Segment> receive_segment(const Listener& listener) {
  const Descriptor sender = listener.accept();
  Descriptor passed = sender ? receive_descriptor(sender) : Descriptor();
  return passed ? std::make_shared<Segment>(std::move(passed)) : nullptr;
}

}  // namespace

std::unique_ptr<Backend> join_local(const Store& store, int rank,
                                    const std::vector<int>& host,
                                    const std::vector<std::string>& processes,
                                    std::int64_t chunk_bytes,
                                    Deadline& deadline) {
  // Every rank does a step and tells all the others its result or its error.
  const auto step = [&](const char* topic, const auto& action) {
    std::string result;
    try {
      result = "+" + action();
    } catch (const CommError& error) {
      result = c10::str("rank ", rank, " ", error.what(),
                        " (COSTEP_BACKEND=gloo needs no shared memory)");
    }
    std::vector<std::string> results = store.exchange(
        topic, rank, static_cast<int>(processes.size()), result, deadline);
    for (std::string& text : results) {
      if (!text.starts_with('+')) {
        throw CommError(text);
      }
      text.erase(0, 1);
    }
    return results;
  };
  const int first = host.front();
  const auto beside_first = [&](int peer) {
    return processes[peer] == processes[first];
  };

  std::shared_ptr<Segment> segment;
  std::optional<Listener> listener;
  const std::vector<std::string> sockets = step("listening", [&] {
    if (rank == first) {
      segment =
          std::make_shared<Segment>(Layout(std::ssize(host), chunk_bytes).end);
    }
    return beside_first(rank) ? "" : listener.emplace().name();
  });

  step("passed", [&] {
    for (const int peer :
         std::span(host).subspan(rank == first ? 1 : host.size())) {
      if (beside_first(peer)) {
        store.set(c10::str("ticket/", peer), issue_ticket(segment), deadline);
      } else {
        send_descriptor(connect_to(sockets[peer]), segment->descriptor());
      }
    }
    return std::string();
  });

  std::shared_ptr<RoundBarrier> rounds;
  step("mapped", [&] {
    if (rank != first) {
      segment =
          listener
              ? receive_segment(*listener)
              : redeem_ticket(
                    store.get(c10::str("ticket/", rank), deadline).value());
    }
    if (!segment) {
      throw CommError(c10::str("got no shared memory from rank ", first));
    }
    std::vector<RoundBarrier::Member> members;
    members.reserve(host.size());
    for (const int peer : host) {
      members.push_back({peer, processes[peer] == processes[rank]});
    }
    rounds = std::make_shared<RoundBarrier>(
        segment, std::ranges::find(host, rank) - host.begin(),
        std::move(members), chunk_bytes);
    return std::string();
  });
  return std::make_unique<LocalBackend>(rounds);
}

}  // namespace costep::detail
