// A store can outlive the ranks, as torchrun's does, so a key may be the work
// of a process that is dead. Each rank therefore draws a random *token*, and
// believes only a key that has its token in the name.
//
//   rank 0                           every other rank
//   "invitation" = T0         --->   answers whichever invitation it sees
//   waits for all answers     <---   "answer/T0/RANK" = T
//   "admission/T" = T0        --->   waits for this
//
// The ranks then work under "session/T0".

#include "costep/comm/bootstrap/meeting.h"

#include <random>

#include "costep/base/log.h"
#include "costep/comm/watch/slow_wait.h"

namespace costep::detail {
namespace {

std::string new_token() {
  std::random_device random;
  return c10::str(random(), "-", random(), "-", random());
}

std::string answer_key(const std::string& invitation, int rank) {
  return c10::str("answer/", invitation, "/", rank);
}

std::vector<int> missing_ranks(const Store& store,
                               const std::string& invitation, int rank,
                               int size, Deadline& deadline) {
  std::vector<int> missing;
  for (int peer = 1; peer < size && !invitation.empty(); ++peer) {
    if (!store.peek(answer_key(invitation, peer), deadline)) {
      missing.push_back(peer);
    }
  }
  if (missing.empty() && rank != 0) {
    missing.push_back(0);
  }
  return missing;
}

/// Polls `ready`, and says once whom it waits for if that takes long.
void await_ranks(c10::function_ref<bool()> ready, const Store& store,
                 const std::string& invitation, int rank, int size,
                 Deadline& deadline) {
  const auto missing = [&] {
    return missing_ranks(store, invitation, rank, size, deadline);
  };
  std::chrono::seconds limit = slow_wait_limit();
  const auto look = [&] {
    if (ready()) {
      return true;
    }
    // Once rank 0 is there, it speaks for all.
    if (limit.count() > 0 && deadline.elapsed() >= limit &&
        (rank == 0 || invitation.empty())) {
      log_line(c10::str("rank ", rank, " has waited ",
                        std::exchange(limit, {}).count(), " s for ",
                        name_ranks(missing()), " to join"));
    }
    return false;
  };
  if (!poll_until(look, deadline)) {
    throw late_ranks(rank, size, missing(), deadline);
  }
}

void invite(const Store& store, const std::string& token, int size,
            Deadline& deadline) {
  store.set("invitation", token, deadline);
  std::vector<std::string> keys;
  const auto have_answered = [&] {
    for (auto peer = static_cast<int>(keys.size()) + 1; peer < size; ++peer) {
      const auto answer = store.peek(answer_key(token, peer), deadline);
      if (!answer) {
        return false;
      }
      if (const std::string theirs = answer->substr(0, answer->find(':'));
          theirs != std::to_string(size)) {
        throw CommError(c10::str("the ranks disagree: rank 0 has size ", size,
                                 ", but rank ", peer, " has size ", theirs));
      }
      keys.push_back(answer_key(token, peer));
    }
    return true;
  };
  await_ranks(have_answered, store, token, 0, size, deadline);
  // The answers are read anew, as a rank may have been replaced meanwhile.
  if (size > 1) {
    store.under("admission")
        .set_all(store.get_all(keys, deadline).value(), token, deadline);
  }
}

/// Returns the token of rank 0.
std::string answer(const Store& store, int rank, int size, Deadline& deadline) {
  const std::string token = c10::str(size, ":", new_token());
  std::string answered;
  std::optional<std::string> admission;
  const auto is_admitted = [&] {
    const auto invitation = store.peek("invitation", deadline);
    if (invitation && *invitation != answered) {
      answered = *invitation;
      store.set(answer_key(answered, rank), token, deadline);
    }
    admission = store.peek("admission/" + token, deadline);
    return admission.has_value();
  };
  await_ranks(is_admitted, store, answered, rank, size, deadline);
  return admission.value();
}

}  // namespace

Meeting meet(const Store& store, int rank, int size, Deadline& deadline) {
  const std::string token =
      rank == 0 ? new_token() : answer(store, rank, size, deadline);
  if (rank == 0) {
    invite(store, token, size, deadline);
  }
  return {store.under("session/" + token), token};
}

}  // namespace costep::detail
