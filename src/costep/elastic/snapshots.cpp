#include "costep/elastic/snapshots.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <ranges>

#include "costep/checkpoint/format/resolve.h"
#include "costep/checkpoint/save.h"

namespace costep::elastic::detail {
namespace {

namespace parts = checkpoint::detail;

/// By a piece's name, the ranks that hold it.
using Holders = std::map<std::string, std::vector<int>>;

Json::Array names_in(const auto& names) { return {names.begin(), names.end()}; }

Json::Array names_of(const Pool& pool) {
  return names_in(std::views::keys(pool));
}

std::set<std::string> pieces_of(Json tree) {
  std::set<std::string> names;
  parts::for_each_piece(tree, [&](const auto& record, const auto& piece) {
    if (record.bytes(piece) > 0) {
      names.insert(parts::pool_name(record.bytes(piece), piece.checksum));
    }
  });
  return names;
}

/// Every rank's `own` on rank 0.
std::vector<Json> gather(const Communicator& comm, const Json& own) {
  const std::vector<std::string> texts = comm.gather(own.dump());
  std::vector<Json> all(texts.size());
  std::ranges::transform(texts, all.begin(), Json::parse);
  return all;
}

Holders holders_of(const Pool& pool, const Communicator& comm) {
  Holders holders;
  for (int rank = 0; const Json& names : gather(comm, names_of(pool))) {
    for (const Json& name : names.array()) {
      holders[name.text()].push_back(rank);
    }
    ++rank;
  }
  return holders;
}

/// Pieces that are to travel. Rank 0 makes the plan.
class Plan {
 public:
  void add(const std::string& name, std::int64_t from, std::int64_t to) {
    moves_.emplace_back(Json::Array{name, from, to});
  }

  void carry_out(Pool& pool, const Communicator& comm) const {
    const Json moves = Json::parse(comm.broadcast(Json(moves_).dump()));
    if (moves.array().empty()) {
      return;
    }
    const at::Tensor nothing = at::empty({0}, at::kByte);
    std::vector outgoing(comm.size(), std::vector{nothing});
    std::vector<std::vector<std::string>> incoming(comm.size());
    for (const Json& move : moves.array()) {
      const std::string& name = move.array()[0].text();
      const std::int64_t from = move.array()[1].count();
      const std::int64_t to = move.array()[2].count();
      if (from == comm.rank()) {
        outgoing[to].push_back(pool.at(name));
      } else if (to == comm.rank()) {
        incoming[from].push_back(name);
      }
    }
    std::vector<at::Tensor> sent;
    std::vector<at::Tensor> received;
    Pool arrivals;
    for (int peer = 0; peer < comm.size(); ++peer) {
      sent.push_back(at::cat(outgoing[peer]));
      std::int64_t bytes = 0;
      for (const std::string& name : incoming[peer]) {
        bytes += std::stoll(name);
      }
      received.push_back(parts::vector_to_fill(bytes, at::kByte));
      for (std::int64_t at = 0; const std::string& name : incoming[peer]) {
        arrivals[name] = received.back().narrow(0, at, std::stoll(name));
        at += std::stoll(name);
      }
    }
    comm.group().all_to_all(received, sent);
    pool.merge(arrivals);
  }

 private:
  Json::Array moves_;
};

/// The next rank to hold a piece: on another host than its `holders`, if any
/// is.
int next_holder(const std::vector<int>& holders,
                const std::vector<int>& hosts) {
  const auto size = static_cast<int>(hosts.size());
  // Ranks of one host tend to be consecutive, so this spreads their pieces.
  const auto start = static_cast<int>(
      holders[0] + std::ranges::count(hosts, hosts[holders[0]]) - 1);
  int nearby = -1;
  for (int distance = 1; distance <= size; ++distance) {
    const int rank = (start + distance) % size;
    const auto is_beside = [&](int each) { return hosts[each] == hosts[rank]; };
    if (std::ranges::none_of(holders, is_beside)) {
      return rank;
    }
    if (nearby < 0 && std::ranges::count(holders, rank) == 0) {
      nearby = rank;
    }
  }
  return nearby;
}

Plan plan_copies(const Json& tree, Holders holders,
                 const std::vector<int>& hosts, int copies) {
  const auto on_one_host = [&](const auto& ranks) {
    return std::ranges::all_of(
        ranks, [&](int rank) { return hosts[rank] == hosts[ranks[0]]; });
  };
  const bool has_hosts = std::ranges::max(hosts) > 0;
  Plan plan;
  for (const std::string& name : pieces_of(tree)) {
    std::vector<int>& ranks = holders.at(name);
    while (ranks.size() < hosts.size() &&
           (std::ssize(ranks) < copies ||
            (copies > 1 && has_hosts && on_one_host(ranks)))) {
      ranks.push_back(next_holder(ranks, hosts));
      plan.add(name, ranks[0], ranks.back());
    }
  }
  return plan;
}

/// Refuses now what would otherwise be refused at the first failure.
void require_resizable(const parts::Save::Held& held, int ranks) {
  const parts::Audience larger{.ranks = ranks + 1,
                               .saved_ranks = ranks,
                               .policies = held.survey.policies,
                               .generators = held.survey.generators};
  try {
    for (const auto& [key, node] : held.tree.object()) {
      parts::resolve(node, key, larger);
    }
  } catch (const checkpoint::CheckpointError& error) {
    costep::detail::refuse("the state could not follow a change of ranks: ",
                           error.what());
  }
}

}  // namespace

void Snapshots::take(const MakeState& make_state, std::int64_t index,
                     const Communicator& comm, const std::vector<int>& hosts,
                     int copies) {
  // Past this, all ranks have completed the last one.
  parts::Save save(make_state, std::nullopt, comm);
  Snapshot snapshot{.index = index};
  if (kept_.size() > 1) {
    snapshot.buffers = std::move(kept_.front().buffers);
    kept_.pop_front();
  }
  save.capture(comm, &snapshot.buffers);
  parts::Save::Held held = save.finish_in_memory(comm);
  const Holders holders = holders_of(held.pieces, comm);
  Plan plan;
  comm.together([&] {
    if (comm.leads()) {
      require_resizable(held, comm.size());
      plan = plan_copies(held.tree, holders, hosts, copies);
    }
  });
  plan.carry_out(held.pieces, comm);
  snapshot.manifest = {.ranks = comm.size(), .state = std::move(held.tree)};
  snapshot.pool = std::move(held.pieces);
  kept_.push_back(std::move(snapshot));
}

bool Snapshots::restore(const MakeState& make_state, std::int64_t earliest,
                        const Communicator& comm) {
  Snapshot chosen;
  Json::Array offers;
  for (const Snapshot& snapshot : kept_) {
    chosen.pool.insert(snapshot.pool.begin(), snapshot.pool.end());
    offers.emplace_back(Json::Array{
        snapshot.index, names_in(pieces_of(snapshot.manifest.state))});
  }
  const Holders holders = holders_of(chosen.pool, comm);
  Json best;  // its index, the rank that has it, and its place there
  for (std::int64_t rank = 0; const Json& theirs : gather(comm, offers)) {
    for (std::int64_t place = 0; const Json& offer : theirs.array()) {
      const std::int64_t index = offer.array()[0].count();
      if (index >= earliest &&
          std::ranges::all_of(offer.array()[1].array(), [&](const Json& name) {
            return holders.contains(name.text());
          })) {
        best = std::vector{index, rank, place};
        earliest = index + 1;
      }
      ++place;
    }
    ++rank;
  }
  best = Json::parse(comm.broadcast(best.dump()));
  if (best.is_null()) {
    return false;
  }
  const std::vector<std::int64_t> where = best.counts();
  const auto owner = static_cast<int>(where[1]);
  Json head;
  if (owner == comm.rank()) {
    const parts::Manifest& own = kept_.at(where[2]).manifest;
    head = Json::Array{own.ranks, own.state};
  }
  head = Json::parse(comm.broadcast(head.dump(), owner));
  chosen.index = where[0];
  chosen.manifest = {.ranks = head.array()[0].count(),
                     .state = head.array()[1]};

  const auto fetch = [&](const std::set<std::string>& missing) {
    Plan plan;
    std::size_t turn = 0;
    for (int rank = 0; const Json& names : gather(comm, names_in(missing))) {
      for (const Json& name : names.array()) {
        const std::vector<int>& ranks = holders.at(name.text());
        plan.add(name.text(), ranks[turn++ % ranks.size()], rank);
      }
      ++rank;
    }
    plan.carry_out(chosen.pool, comm);
  };
  parts::load_held(make_state, chosen.manifest, chosen.pool, comm, fetch);
  const std::set<std::string> used = pieces_of(chosen.manifest.state);
  std::erase_if(chosen.pool,
                [&](const auto& piece) { return !used.contains(piece.first); });
  kept_ = {std::move(chosen)};
  return true;
}

}  // namespace costep::elastic::detail
