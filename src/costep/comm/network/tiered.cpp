// The first rank of each host is its *leader*. Reductions and broadcasts meet
// at the leaders, so that each byte crosses the network once a host. All-to-all
// and messages have nothing to share, and go from rank to rank.

#include <c10/util/ScopeExit.h>

#include <numeric>

#include "costep/comm/network/backends.h"
#include "costep/comm/operands.h"

namespace costep::detail {
namespace {

class TieredBackend final : public Backend {
 public:
  TieredBackend(TieredParts parts, Hosts hosts, int rank)
      : parts_(std::move(parts)),
        hosts_(std::move(hosts)),
        host_(host_of(hosts_, rank)) {
    const auto ranks = std::transform_reduce(hosts_.begin(), hosts_.end(), 0.0,
                                             std::plus{}, std::ranges::ssize);
    if (std::ranges::count(hosts_, hosts_[0].size(), std::ranges::size) <
        std::ssize(hosts_)) {
      for (const std::vector<int>& host : hosts_) {
        shares_.push_back(static_cast<double>(host.size()) / ranks);
      }
    }
  }

  std::string_view name() const override { return "tiered"; }

  void barrier(Call& /*call*/) override {
    TORCH_INTERNAL_ASSERT(false, "to compare the ranks' calls is a barrier");
  }

  void broadcast(Call& call, const Piece& data, int root) override {
    const int source = host_of(hosts_, root);
    if (source == host_) {
      local().broadcast(call, data, place_of(root));
    }
    as_leader(call,
              [&](Backend& leaders) { leaders.broadcast(call, data, source); });
    if (source != host_) {
      release(call, data);
    }
  }

  void all_reduce(Call& call, const Piece& data) override {
    all_reduce_fed(call, {{{data, call.signature.dtype}}});
  }

  /// Each chunk enters the network as soon as this host has reduced it, and is
  /// passed on here as soon as it is back.
  void all_reduce_fed(Call& call, const Feed& feed) override {
    const Feed chunks = feed.in_chunks(static_cast<int>(hosts_.size()));
    Call near = call;
    near.waited = {};
    const Feed reduced{chunks.items,
                       [&](Call& waiting, std::size_t i) {
                         chunks.await(waiting, i);
                         near.signature.dtype = chunks.items[i].dtype;
                         reduce_to_leader(near, chunks.items[i].data);
                       },
                       [&](std::size_t i) {
                         release(near, chunks.items[i].data);
                         chunks.finish(i);
                       }};
    as_leader(call,
              [&](Backend& leaders) { leaders.all_reduce_fed(call, reduced); });
    if (!parts_.leaders) {
      for (std::size_t i = 0; i < reduced.items.size(); ++i) {
        reduced.await(call, i);
      }
      for (std::size_t i = 0; i < reduced.items.size(); ++i) {
        reduced.finish(i);
      }
    }
    call.waited += near.waited;
  }

  void all_gather(Call& call, Pieces outputs, const Piece& input) override {
    const Packed packed(outputs, hosts_);
    PieceList received = of_neighbours(packed.ranks);
    local().all_gather(call, received, input);
    as_leader(call, [&](Backend& leaders) {
      leaders.all_gather(call, packed.hosts, packed.hosts[host_]);
    });
    release(call, packed.whole);
    for (std::size_t rank = 0; rank < outputs.size(); ++rank) {
      copy_into(outputs[rank], packed.ranks[rank].data);
    }
  }

  void reduce_scatter(Call& call, const Piece& output, Pieces inputs) override {
    const Packed packed(inputs, hosts_, /*in_place=*/false);
    for (std::size_t rank = 0; rank < inputs.size(); ++rank) {
      copy_into(packed.ranks[rank], inputs[rank].data);
    }
    reduce_to_leader(call, packed.whole);
    as_leader(call, [&](Backend& leaders) {
      leaders.reduce_scatter(call, packed.hosts[host_], packed.hosts);
    });
    PieceList received = no_pieces(neighbours().size());
    received[0] = output;
    local().all_to_all(call, received,
                       parts_.leaders ? of_neighbours(packed.ranks)
                                      : no_pieces(received.size()));
  }

  void all_to_all(Call& call, Pieces outputs, Pieces inputs) override {
    local().all_to_all(call, of_neighbours(outputs), of_neighbours(inputs));
    PieceList far_outputs(outputs.begin(), outputs.end());
    PieceList far_inputs(inputs.begin(), inputs.end());
    for (const int rank : neighbours()) {
      far_outputs[rank] = far_inputs[rank] = {};
    }
    parts_.all->all_to_all(call, far_outputs, far_inputs);
  }

  // One transport, since a receive from any source must see every sender.
  void start(Transfer transfer, Completion& completion) override {
    parts_.all->start(std::move(transfer), completion);
  }

  void check_alive(std::span<const int> ranks) override {
    local().check_alive(ranks);
  }

  void leave() override { local().leave(); }

  void abort(const std::string& reason) noexcept override {
    for (Backend* part : std::initializer_list<Backend*>{
             parts_.local.get(), parts_.all.get(), parts_.leaders.get()}) {
      if (part != nullptr) {
        part->abort(reason);
      }
    }
  }

 private:
  /// Room for a piece of every rank, host after host. Pieces that already lie
  /// so are used where they are, if `in_place`.
  struct Packed {
    at::Tensor memory;
    Piece whole;
    PieceList ranks;
    PieceList hosts;

    Packed(Pieces pieces, const Hosts& layout, bool in_place = true)
        : ranks(no_pieces(pieces.size())) {
      PieceList ordered;
      for (const std::vector<int>& host : layout) {
        for (const int rank : host) {
          ordered.push_back(pieces[rank]);
        }
      }
      const std::optional<Piece> joined = join(ordered);
      if (!joined || !in_place) {
        memory = scratch(total_bytes(pieces));
      }
      whole = memory.defined() ? piece_of(memory) : *joined;
      std::int64_t end = 0;
      for (const std::vector<int>& host : layout) {
        const std::int64_t start = end;
        for (const int rank : host) {
          ranks[rank] = whole.window(end, pieces[rank].bytes);
          end += pieces[rank].bytes;
        }
        hosts.push_back(whole.window(start, end - start));
      }
    }
  };

  Backend& local() const { return *parts_.local; }
  const std::vector<int>& neighbours() const { return hosts_[host_]; }

  int place_of(int rank) const {
    return static_cast<int>(std::ranges::find(neighbours(), rank) -
                            neighbours().begin());
  }

  PieceList of_neighbours(Pieces pieces) const {
    PieceList chosen;
    for (const int rank : neighbours()) {
      chosen.push_back(pieces[rank]);
    }
    return chosen;
  }

  /// The leaders' stage, during which a leader still notices its own host fail.
  void as_leader(Call& call, const auto& stage) const {
    if (!parts_.leaders) {
      return;
    }
    const Interrupt* outer = call.interrupt;
    const Interrupt watch = [&] {
      // Neighbours may be done with a broadcast, but wait for anything else.
      local().check_alive(call.signature.op == Op::kBroadcast
                              ? std::span<const int>()
                              : neighbours());
      if (*outer) {
        (*outer)();
      }
    };
    const auto restore = c10::make_scope_exit([&] {
      call.interrupt = outer;
      call.shares = {};
    });
    call.interrupt = &watch;
    if (call.signature.reduce == ReduceOp::kAvg) {
      call.shares = shares_;  // each host has taken its own mean
    }
    stage(*parts_.leaders);
  }

  void reduce_to_leader(Call& call, const Piece& data) const {
    PieceList inputs = no_pieces(neighbours().size());
    inputs[0] = data;
    local().reduce_scatter(call, parts_.leaders ? data : Piece{}, inputs);
  }

  /// Passes the leader's result to its neighbours.
  void release(Call& call, const Piece& data) const {
    local().broadcast(call, data, 0);
  }

  TieredParts parts_;
  Hosts hosts_;
  int host_;
  std::vector<double> shares_;  // by host, unless all have equally many ranks
};

}  // namespace

std::unique_ptr<Backend> make_tiered(TieredParts parts, Hosts hosts, int rank) {
  return std::make_unique<TieredBackend>(std::move(parts), std::move(hosts),
                                         rank);
}

}  // namespace costep::detail
