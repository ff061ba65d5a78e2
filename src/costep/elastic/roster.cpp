#include "costep/elastic/roster.h"

#include <torch/csrc/distributed/c10d/Store.hpp>

#include <algorithm>
#include <thread>

#include "costep/base/environment.h"
#include "costep/comm/bootstrap/rendezvous.h"

namespace costep::elastic::detail {
namespace {

using costep::detail::Store;

/// The first epoch waits this many times `silence` for all the launcher's
/// ranks.
constexpr int kStartingSilences = 10;

/// The store of this thread's next job, and how many ranks were launched.
Board open_board(const Options& options, int& expected) {
  thread_local int jobs = 0;
  std::string prefix = c10::str("costep/elastic/", jobs++);
  costep::detail::Deadline deadline(options.patience, options.group.interrupt);
  const std::string address = costep::detail::variable("COSTEP_STORE");
  std::optional<Store> store;
  if (options.store) {
    store = Store(options.store());
  } else {
    const auto launched = costep::detail::rendezvous_from_env(deadline);
    store = launched.store;
    expected = launched.size;
    if (address.empty() || address.starts_with('/')) {
      // torchrun keeps its own store when it starts all ranks anew.
      prefix += "/" + costep::detail::variable("TORCHELASTIC_RESTART_COUNT");
    }
  }
  return {store->under(prefix), options.patience, options.group.interrupt};
}

}  // namespace

Roster::Roster(const Options& options)
    : options_(options), board_(open_board(options, expected_)) {}

bool Roster::has_arrivals() const {
  return !board_.peek(c10::str("arrival/", epoch_.arrivals)).is_null();
}

void Roster::arrive() {
  arrival_ = epoch_.arrivals;
  while (board_.claim(c10::str("arrival/", arrival_), self.to_json()) !=
         self.to_json()) {
    ++arrival_;
  }
}

const Epoch& Roster::enter() {
  std::optional<Clock::time_point> ended;
  std::optional<Probe> probe;
  const Clock::time_point start = Clock::now();
  while (true) {
    if (const Json next = board_.peek(c10::str("epoch/", epoch_.number + 1));
        !next.is_null()) {
      epoch_ = Epoch::parse(next);
      ended.reset();
      probe.reset();
      continue;
    }
    const bool is_member = epoch_.rank_of(self) >= 0;
    if (is_member && epoch_.number > entered_) {
      entered_ = epoch_.number;
      return epoch_;
    }
    const std::optional<Ending> ending = board_.ending_of(epoch_);
    if (ending && ending->kind == Ending::kDone) {
      throw Finished(
          "the job has been completed without this rank; a new job needs a new "
          "store");
    }
    if (ending && ending->kind == Ending::kError) {
      throw Error("the job has ended: " + ending->reason);
    }
    if (!is_member && arrival_ < epoch_.arrivals) {
      arrive();
    }
    if (ending) {
      ended = ended.value_or(Clock::now());
      propose(*ending, Clock::now() - *ended);
    } else {  // all its members may be dead
      probe = probe.value_or(Probe(epoch_.members[0], options_.silence));
      if (const auto gone = probe->look(board_, self, /*asks=*/true)) {
        board_.end(epoch_, *gone);
      }
    }
    if (options_.group.interrupt) {
      options_.group.interrupt();
    }
    std::this_thread::sleep_for(std::clamp<Clock::duration>(
        (Clock::now() - start) / 8, Milliseconds(1), Milliseconds(50)));
  }
}

void Roster::add_arrivals(Epoch& next, std::vector<std::string>& news) const {
  for (;; ++next.arrivals) {
    const Json json = board_.peek(c10::str("arrival/", next.arrivals));
    if (json.is_null()) {
      return;
    }
    const Member member = Member::parse(json);
    if (member.is_new &&
        std::ranges::any_of(next.members, [&](const Member& each) {
          return each.is_new && (each.comes_alone || member.comes_alone);
        })) {
      return;
    }
    if (next.rank_of(member) < 0 && !member.has_died(self)) {
      news.push_back(member.describe() +
                     (member.is_new ? " has joined" : " is back"));
      next.members.push_back(member);
    }
  }
}

void Roster::propose(const Ending& ending, Clock::duration waited) const {
  Epoch next{.number = epoch_.number + 1, .arrivals = epoch_.arrivals};
  std::vector<std::string> news;
  for (int rank = 0; const Member& member : epoch_.members) {
    const Json answer =
        board_.peek(c10::str("present/", epoch_.number, "/", member.token));
    const char* fate = nullptr;
    if (answer == Json(false)) {
      fate = "has left";
    } else if (member.has_died(self)) {
      fate = "has died";
    } else if (answer.is_null()) {
      if (member.token != ending.culprit && waited < options_.silence) {
        return;
      }
      fate = "does not answer";
    } else if (ending.kind == Ending::kRefusal &&
               Member::parse(answer).is_new) {
      fate = "was refused";
    } else {
      next.members.push_back(Member::parse(answer));
    }
    if (fate != nullptr) {
      news.push_back(
          c10::str("rank ", rank, " (", member.describe(), ") ", fate));
      next.has_lost = true;
    }
    ++rank;
  }
  if (!ending.reason.empty() &&
      (!next.has_lost || ending.kind == Ending::kRefusal)) {
    news.push_back(ending.reason.substr(0, ending.reason.find('\n')));
  }
  add_arrivals(next, news);
  const bool all_have_started = epoch_.number > 0 ||
                                next.arrivals >= expected_ ||
                                waited >= kStartingSilences * options_.silence;
  next.is_farewell = is_leaving && next.rank_of(self) >= 0;
  if (!next.members.empty() &&
      (next.is_farewell ||
       (all_have_started && std::ssize(next.members) >= options_.min_ranks) ||
       waited >= options_.patience)) {
    next.news = c10::Join("; ", news);
    board_.claim(c10::str("epoch/", next.number), next.to_json());
  }
}

}  // namespace costep::elastic::detail
