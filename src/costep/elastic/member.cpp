#include "costep/elastic/member.h"

#include <unistd.h>

#include <fstream>
#include <random>

#include "costep/comm/bootstrap/host.h"
#include "costep/error.h"

namespace costep::elastic::detail {
namespace {

/// When a process was started. Empty if it has ended, even if it is not reaped.
std::string birth_of(std::int64_t pid) {
  std::string line;
  std::getline(std::ifstream(c10::str("/proc/", pid, "/stat")), line, '\0');
  // The fields from the third on follow the program's name, in brackets.
  std::istringstream fields(line.substr(line.rfind(')') + 1));
  std::string state;
  std::string field;
  fields >> state;
  for (int number = 4; number <= 22; ++number) {
    fields >> field;
  }
  return state == "Z" || state == "X" ? "" : field;
}

}  // namespace

Member Member::of_this_process() {
  std::random_device random;
  return {.token = c10::str(random(), "-", random(), "-", random()),
          .host = costep::detail::host_name(),
          .place =
              costep::detail::host_identity() + costep::detail::pid_namespace(),
          .pid = getpid(),
          .birth = birth_of(getpid()),
          .process_group = getpgrp()};
}

Member Member::parse(const Json& json) {
  const Json::Array& items = json.array();
  return {items.at(0).text(),        items.at(1).text(),
          items.at(2).text(),        items.at(3).count(),
          items.at(4).text(),        items.at(5).count(),
          items.at(6) == Json(true), items.at(7) == Json(true)};
}

Json Member::to_json() const {
  return Json::Array{token, host,          place,  pid,
                     birth, process_group, is_new, comes_alone};
}

bool Member::has_died(const Member& observer) const {
  return place == observer.place && birth_of(pid) != birth;
}

std::string Member::describe() const {
  return c10::str("process ", pid, " on ", host);
}

}  // namespace costep::elastic::detail
