// costep-run: starts the ranks of a job on this host and supervises them.

#include <algorithm>
#include <charconv>
#include <exception>
#include <iostream>
#include <string_view>

#include "job.h"

namespace {

constexpr std::string_view kUsage =
    R"(usage: costep-run -n N [--respawn M] [--] PROGRAM [ARGUMENT...]

Runs N copies of PROGRAM as the ranks of one job, and tags each line of their
output with the rank. The first failure ends the job and is its exit status.

With --respawn, for a program that uses costep::elastic, a rank that dies leaves
the others running. It is replaced, up to M times in all.
)";

int misuse(std::string_view problem, std::string_view word = "") {
  std::cerr << "costep-run: " << problem << word << "\n" << kUsage;
  return 2;
}

std::optional<int> whole_number(std::string_view text) {
  int number = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc{} && end == text.end() ? std::optional(number)
                                                   : std::nullopt;
}

}  // namespace

int main(int /*argc*/, char** argv) {
  int ranks = 0;
  std::optional<int> respawns;
  char** next = argv + 1;
  while (*next != nullptr && **next == '-') {
    const std::string_view option = *next++;
    if (option == "--") {
      break;
    }
    if (option == "-h" || option == "--help") {
      std::cout << kUsage;
      return 0;
    }
    const bool is_respawn =
        option == "--respawn" || option.starts_with("--respawn=");
    if (!is_respawn && !option.starts_with("-n")) {
      return misuse("unknown option ", option);
    }
    std::string_view count = option.substr(
        std::min(option.size(), is_respawn ? sizeof "--respawn" : 2));
    if (count.empty() && *next != nullptr) {
      count = *next++;
    }
    if (is_respawn) {
      respawns = whole_number(count);
      if (respawns.value_or(-1) < 0) {
        return misuse("--respawn needs a number of 0 or more, not: ", count);
      }
    } else if (ranks = whole_number(count).value_or(0); ranks < 1) {
      return misuse("-n needs a positive number of ranks, not: ", count);
    }
  }
  if (ranks == 0 || *next == nullptr) {
    return misuse(ranks == 0 ? "-n is missing" : "the program is missing");
  }
  try {
    return costep::launcher::run_job(ranks, respawns, next);
  } catch (const std::exception& error) {
    std::cerr << "costep-run: " << error.what() << "\n";
    return 1;
  }
}
