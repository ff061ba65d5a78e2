// Ranks exchange their meters' ledgers, and find the shortest hold of each
// call.

#include "costep/comm/timings.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <iomanip>
#include <sstream>

#include "costep/comm/group.h"
#include "costep/comm/group_state.h"

namespace costep {
namespace {

using detail::Ledger;
using detail::Meter;
using Numbers = std::vector<std::int64_t>;

Numbers encode(const Meter::Period& period) {
  Numbers numbers{period.length.count(), period.held.count(), period.bytes};
  for (const auto& [id, ledger] : period.ledgers) {
    numbers.insert(numbers.end(), {static_cast<std::int64_t>(id), ledger.shift,
                                   std::ssize(ledger.lines)});
    for (const Ledger::Line& line : ledger.lines) {
      numbers.insert(numbers.end(), {line.calls, line.nanoseconds});
    }
  }
  return numbers;
}

Meter::Period decode(const Numbers& numbers) {
  using Duration = detail::Clock::duration;
  auto next = numbers.begin();
  Meter::Period period{Duration(*next++), Duration(*next++), *next++};
  while (next != numbers.end()) {
    Ledger& ledger = period.ledgers[*next++];
    ledger.shift = static_cast<int>(*next++);
    ledger.lines.resize(*next++);
    for (Ledger::Line& line : ledger.lines) {
      line = {*next++, *next++};
    }
  }
  return period;
}

std::vector<Meter::Period> gather_periods(const Group& group, Numbers own) {
  const auto view = [](Numbers& numbers) {
    return at::from_blob(numbers.data(), {std::ssize(numbers)}, at::kLong);
  };
  Numbers length{std::ssize(own)};
  Numbers lengths(group.size());
  group.all_gather_single(view(lengths), view(length));
  std::vector<Numbers> all(lengths.begin(), lengths.end());
  std::vector<at::Tensor> outputs(all.size());
  std::ranges::transform(all, outputs.begin(), view);
  group.all_gather(outputs, view(own));
  std::vector<Meter::Period> periods(all.size());
  std::ranges::transform(all, periods.begin(), decode);
  return periods;
}

/// The sum over one group's calls of the shortest hold in each.
std::int64_t shortest_holds(const std::vector<const Ledger*>& ledgers) {
  const int shift = std::ranges::max(ledgers, {}, &Ledger::shift)->shift;
  std::map<std::int64_t, Numbers> holds;  // by call, and then by rank
  for (std::size_t rank = 0; rank < ledgers.size(); ++rank) {
    for (const Ledger::Line& line : ledgers[rank]->lines) {
      const std::int64_t calls = line.calls >> (shift - ledgers[rank]->shift);
      holds.try_emplace(calls, ledgers.size()).first->second[rank] +=
          line.nanoseconds;
    }
  }
  std::int64_t sum = 0;
  for (const auto& [calls, by_rank] : holds) {
    sum += std::ranges::min(by_rank);
  }
  return sum;
}

}  // namespace

Timings Group::timings() const {
  const auto periods = gather_periods(*this, encode(state().meter->take()));
  std::map<std::uint64_t, std::vector<const Ledger*>> by_group;
  for (const Meter::Period& period : periods) {
    for (const auto& [id, ledger] : period.ledgers) {
      by_group[id].push_back(&ledger);
    }
  }
  std::map<std::uint64_t, double> wire;
  for (const auto& [id, ledgers] : by_group) {
    wire[id] = static_cast<double>(shortest_holds(ledgers)) / 1e9;
  }
  Timings timings;
  for (const Meter::Period& period : periods) {
    using Seconds = std::chrono::duration<double>;
    RankTimings& own = timings.ranks.emplace_back();
    for (const auto& [id, ledger] : period.ledgers) {
      own.wire += wire[id];
    }
    own.waiting = std::max(Seconds(period.held).count() - own.wire, 0.0);
    own.compute = std::max(Seconds(period.length - period.held).count(), 0.0);
    own.bytes = period.bytes;
  }
  return timings;
}

int Timings::slowest() const {
  return static_cast<int>(
      std::ranges::max_element(ranks, {}, &RankTimings::compute) -
      ranks.begin());
}

std::string Timings::table() const {
  std::ostringstream text;
  text << "rank  compute s  waiting s     wire s         MB" << std::fixed
       << std::setprecision(3);
  const int last = slowest();
  for (int rank = 0; const RankTimings& own : ranks) {
    text << '\n' << std::setw(4) << rank;
    for (const double number : {own.compute, own.waiting, own.wire,
                                static_cast<double>(own.bytes) / 1e6}) {
      text << ' ' << std::setw(10) << number;
    }
    text << (rank++ == last ? "  slowest" : "");
  }
  return text.str();
}

std::map<std::string, double> Timings::numbers() const {
  std::map<std::string, double> all{{"slowest_rank", slowest()}};
  for (int rank = 0; const RankTimings& own : ranks) {
    const std::string prefix = c10::str("rank", rank++, "/");
    all.insert({{prefix + "compute", own.compute},
                {prefix + "waiting", own.waiting},
                {prefix + "wire", own.wire},
                {prefix + "bytes", own.bytes}});
  }
  return all;
}

}  // namespace costep
