#pragma once

#include "costep/checkpoint/format/json.h"

namespace costep::elastic::detail {

using checkpoint::detail::Json;

/// One call of run(), as the other ranks know it.
struct Member {
  std::string token;  ///< random
  std::string host;
  std::string place;  ///< equal where process ids mean the same
  std::int64_t pid = 0;
  std::string birth;  ///< tells it from a later process with that id
  std::int64_t process_group = 0;  ///< by which costep-run knows it

  /// It has not had the job's state yet.
  bool is_new = true;

  /// It was among several newcomers of which one was refused, so it must be the
  /// only newcomer of its next epoch.
  bool comes_alone = false;

  static Member of_this_process();
  static Member parse(const Json& json);
  Json to_json() const;

  /// Whether `observer` can see that its process has ended.
  bool has_died(const Member& observer) const;

  /// "process 812 on node3".
  std::string describe() const;
};

}  // namespace costep::elastic::detail
