#include "costep/checkpoint/format/json.h"

#include <algorithm>
#include <bit>

namespace costep::checkpoint::detail {

std::int64_t Json::count() const {
  const auto* number = get_if<std::int64_t>();
  if (number == nullptr || *number < 0) {
    mismatch("a count");
  }
  return *number;
}

std::vector<std::int64_t> Json::counts() const {
  std::vector<std::int64_t> numbers(array().size());
  std::ranges::transform(array(), numbers.begin(), &Json::count);
  return numbers;
}

const Json* Json::find(std::string_view key, std::size_t hint) const {
  const Object& members = object();
  if (hint < members.size() && members[hint].first == key) {
    return &members[hint].second;
  }
  for (const auto& [name, member] : members) {
    if (name == key) {
      return &member;
    }
  }
  return nullptr;
}

const Json& Json::at(std::string_view key) const {
  const Json* member = find(key);
  if (member == nullptr) {
    fail("'", key, "' is missing");
  }
  return *member;
}

bool Json::operator==(const Json& other) const {
  const auto* ours = get_if<double>();
  const auto* theirs = other.get_if<double>();
  if (ours != nullptr && theirs != nullptr) {
    return std::bit_cast<std::uint64_t>(*ours) ==
           std::bit_cast<std::uint64_t>(*theirs);
  }
  return data_ == other.data_;
}

void Json::mismatch(const char* expected) const {
  const std::string found = dump();
  // ASCII alone, so that the cut cannot split a character.
  const auto end = std::ranges::find_if(
      found, [](char c) { return static_cast<unsigned char>(c) > 0x7f; });
  const auto shown = std::min<std::size_t>(end - found.begin(), 40);
  fail("expected ", expected, ", but found ", found.substr(0, shown),
       shown < found.size() ? "..." : "");
}

}  // namespace costep::checkpoint::detail
