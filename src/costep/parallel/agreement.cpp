#include "costep/parallel/agreement.h"

#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <sstream>
#include <unordered_map>

namespace costep::detail {
namespace {

std::vector<std::string> gather_texts(const Group& group, std::string own) {
  const auto bytes_of = [](std::string& text) {
    return at::from_blob(text.data(), {std::ssize(text)}, at::kByte);
  };
  std::vector<std::string> texts;
  for (const std::int64_t length : gather_numbers(group, std::ssize(own))) {
    texts.emplace_back(length, ' ');
  }
  std::vector<at::Tensor> outputs(texts.size());
  std::ranges::transform(texts, outputs.begin(), bytes_of);
  group.all_gather(outputs, bytes_of(own));
  return texts;
}

std::string next_line(std::istream& text) {
  std::string line;
  return std::getline(text, line) ? line : "nothing more";
}

}  // namespace

std::vector<std::int64_t> gather_numbers(const Group& group, std::int64_t own) {
  std::vector<std::int64_t> numbers(group.size());
  group.all_gather_single(
      at::from_blob(numbers.data(), {group.size()}, at::kLong),
      at::from_blob(&own, {1}, at::kLong));
  return numbers;
}

bool all_equal(const Group& group, std::uint64_t number) {
  const auto own = static_cast<std::int64_t>(number);
  return std::ranges::count(gather_numbers(group, own), own) == group.size();
}

std::unordered_set<std::int64_t> common_keys(const Group& group,
                                             std::vector<std::int64_t> own) {
  own.resize(std::ranges::max(gather_numbers(group, std::ssize(own))));
  std::vector<std::int64_t> all(own.size() * group.size());
  group.all_gather_single(
      at::from_blob(all.data(), {std::ssize(all)}, at::kLong),
      at::from_blob(own.data(), {std::ssize(own)}, at::kLong));
  std::unordered_map<std::int64_t, int> holders;
  std::unordered_set<std::int64_t> common;
  for (const std::int64_t key : all) {
    if (key != 0 && ++holders[key] == group.size()) {
      common.insert(key);
    }
  }
  return common;
}

void require_agreement(const Group& group, const char* problem,
                       const std::vector<std::string>& lines) {
  const std::string own = c10::Join("\n", lines);
  if (all_equal(group, std::hash<std::string>{}(own))) {
    return;
  }
  const std::vector<std::string> texts = gather_texts(group, own);
  for (int rank = 1; rank < group.size(); ++rank) {
    std::istringstream first(texts[0]);
    std::istringstream other(texts[rank]);
    while (first || other) {
      const std::string expected = next_line(first);
      const std::string actual = next_line(other);
      if (expected != actual) {
        refuse(problem, ": rank 0 has ", expected, ", but rank ", rank, " has ",
               actual);
      }
    }
  }
}

}  // namespace costep::detail
