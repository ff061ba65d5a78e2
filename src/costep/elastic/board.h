#pragma once

// What a job's ranks tell each other through the store. An *epoch* is a
// numbered list of members, which train together until it ends. To *claim* a
// key is to set it unless it has a value, so all ranks learn the same one.
//
//   terms              claimed: the arguments that all ranks must share
//   epoch/N            claimed: the members of epoch N
//   end/N              claimed: why it has ended
//   present/N/TOKEN    a member's answer to that end
//   arrival/K          claimed: the Kth rank to ask for a place
//   ask/TOKEN          a question whether a member is alive
//   reply/TOKEN        its answer: the same text

#include "costep/comm/bootstrap/store.h"
#include "costep/elastic/member.h"

namespace costep::elastic::detail {

using costep::detail::Clock;
using Milliseconds = std::chrono::milliseconds;

struct Epoch {
  std::int64_t number = 0;  ///< from 1
  std::vector<Member> members;
  std::int64_t arrivals = 0;  ///< how many it and those before have dealt with
  bool has_lost = false;      ///< a member of the one before
  std::string news;           ///< who has come and gone, and why

  /// It only saves, for a member that is leaving, so it needs no `min_ranks`.
  bool is_farewell = false;

  /// The rank of `member`, or -1.
  int rank_of(const Member& member) const;

  static Epoch parse(const Json& json);
  Json to_json() const;
};

struct Ending {
  enum Kind : std::uint8_t {
    kChange,   ///< the next epoch follows
    kRefusal,  ///< the same, without this one's newcomers
    kDone,     ///< all members have taken the last step
    kError     ///< the job is over
  };

  Kind kind = kChange;
  std::string reason;
  std::string culprit =
      {};  ///< the token of the member that is silent, or threw

  static Ending parse(const Json& json);
  Json to_json() const;
};

/// The store, with JSON for its values. A CommError means that it is lost.
class Board {
 public:
  Board(costep::detail::Store store, Milliseconds patience, Interrupt interrupt)
      : store_(std::move(store)),
        patience_(patience),
        interrupt_(std::move(interrupt)) {}

  /// The same store, for another thread.
  Board with(Interrupt interrupt) const {
    return {store_, patience_, std::move(interrupt)};
  }

  const costep::detail::Store& store() const { return store_; }

  /// Null if the key has no value.
  Json peek(const std::string& key) const;
  void set(const std::string& key, const Json& value) const;
  Json claim(const std::string& key, const Json& value) const;

  std::optional<Ending> ending_of(const Epoch& epoch) const;

  /// Returns the ending that counts, which is the first.
  Ending end(const Epoch& epoch, const Ending& ending) const;

 private:
  costep::detail::Store store_;
  Milliseconds patience_;
  Interrupt interrupt_;
};

/// Asks again and again whether one member is alive.
class Probe {
 public:
  Probe(Member member, Milliseconds silence)
      : member_(std::move(member)), silence_(silence) {}

  /// Never waits. Returns what ends the epoch if the member is gone. It sees a
  /// death on this host by itself, and `asks` only if told to.
  std::optional<Ending> look(const Board& board, const Member& self, bool asks);

 private:
  Member member_;
  Milliseconds silence_;
  std::optional<Json> earlier_reply_;  // while a question is open
  Clock::time_point since_;            // that question, or the last reply
};

}  // namespace costep::elastic::detail
