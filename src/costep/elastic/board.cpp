#include "costep/elastic/board.h"

#include <algorithm>

#include "costep/checkpoint/format/checksum.h"

namespace costep::elastic::detail {

using costep::detail::Deadline;

int Epoch::rank_of(const Member& member) const {
  const auto found = std::ranges::find(members, member.token, &Member::token);
  return found == members.end() ? -1
                                : static_cast<int>(found - members.begin());
}

// Messages are stored in hexadecimal, since they need not be UTF-8.

Epoch Epoch::parse(const Json& json) {
  const Json::Array& items = json.array();
  Epoch epoch{.number = items.at(0).count(),
              .arrivals = items.at(2).count(),
              .has_lost = items.at(3) == Json(true),
              .news = checkpoint::detail::from_hex(items.at(4).text()),
              .is_farewell = items.at(5) == Json(true)};
  std::ranges::transform(items.at(1).array(), std::back_inserter(epoch.members),
                         Member::parse);
  return epoch;
}

Json Epoch::to_json() const {
  Json::Array list(members.size());
  std::ranges::transform(members, list.begin(), &Member::to_json);
  return Json::Array{
      number,     list, arrivals, has_lost, costep::detail::to_hex(news),
      is_farewell};
}

Ending Ending::parse(const Json& json) {
  const Json::Array& items = json.array();
  return {static_cast<Kind>(items.at(0).count()),
          checkpoint::detail::from_hex(items.at(1).text()), items.at(2).text()};
}

Json Ending::to_json() const {
  return Json::Array{std::int64_t{kind}, costep::detail::to_hex(reason),
                     culprit};
}

Json Board::peek(const std::string& key) const {
  Deadline deadline(patience_, interrupt_);
  return Json::parse(store_.peek(key, deadline).value_or("null"));
}

void Board::set(const std::string& key, const Json& value) const {
  Deadline deadline(patience_, interrupt_);
  store_.set(key, value.dump(), deadline);
}

Json Board::claim(const std::string& key, const Json& value) const {
  Deadline deadline(patience_, interrupt_);
  return Json::parse(store_.claim(key, value.dump(), deadline));
}

std::optional<Ending> Board::ending_of(const Epoch& epoch) const {
  if (epoch.number == 0) {
    return Ending{};
  }
  const Json json = peek(c10::str("end/", epoch.number));
  return json.is_null() ? std::nullopt : std::optional(Ending::parse(json));
}

Ending Board::end(const Epoch& epoch, const Ending& ending) const {
  return Ending::parse(claim(c10::str("end/", epoch.number), ending.to_json()));
}

std::optional<Ending> Probe::look(const Board& board, const Member& self,
                                  bool asks) {
  const auto gone = [&](const char* how) {
    return Ending{Ending::kChange, member_.describe() + how, member_.token};
  };
  if (member_.has_died(self)) {
    return gone(" has ended");
  }
  // Taken before the look, since this process may itself freeze after that.
  const Clock::time_point now = Clock::now();
  if (!earlier_reply_) {
    if (asks && now - since_ >= silence_ / 2) {
      earlier_reply_ = board.peek("reply/" + member_.token);
      board.set("ask/" + member_.token,
                c10::str(self.token, "/", now.time_since_epoch().count()));
      since_ = Clock::now();
    }
  } else if (board.peek("reply/" + member_.token) != *earlier_reply_) {
    earlier_reply_.reset();
    since_ = now;
  } else if (now - since_ >= silence_) {
    return gone(" does not answer");
  }
  return std::nullopt;
}

}  // namespace costep::elastic::detail
