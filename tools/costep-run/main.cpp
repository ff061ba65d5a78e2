// costep-run: starts the ranks of a job on this host and supervises them.

#include <algorithm>
#include <charconv>
#include <exception>
#include <iostream>
#include <string_view>

#include "job.h"

namespace {

constexpr std::string_view kUsage =
    R"(usage: costep-run -n N [--] PROGRAM [ARGUMENT...]

Runs N copies of PROGRAM as the ranks of one job, and tags each line of their
output with the rank. The first failure ends the job and is its exit status.
)";

int misuse(std::string_view problem, std::string_view word = "") {
  std::cerr << "costep-run: " << problem << word << "\n" << kUsage;
  return 2;
}

}  // namespace

int main(int /*argc*/, char** argv) {
  int ranks = 0;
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
    if (!option.starts_with("-n")) {
      return misuse("unknown option ", option);
    }
    std::string_view count = option;
    count.remove_prefix(2);
    if (count.empty() && *next != nullptr) {
      count = *next++;
    }
    const auto [end, error] =
        std::from_chars(count.begin(), count.end(), ranks);
    if (error != std::errc{} || end != count.end() || ranks < 1) {
      return misuse("-n needs a positive number of ranks, not: ", count);
    }
  }
  if (ranks == 0 || *next == nullptr) {
    return misuse(ranks == 0 ? "-n is missing" : "the program is missing");
  }
  try {
    return costep::launcher::run_job(ranks, next);
  } catch (const std::exception& error) {
    std::cerr << "costep-run: " << error.what() << "\n";
    return 1;
  }
}
