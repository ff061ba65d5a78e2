#pragma once

// Saving and loading, for either language, and what the two share.

#include "costep/checkpoint/checkpoint.h"
#include "costep/checkpoint/communicator.h"
#include "costep/checkpoint/format/manifest.h"
#include "costep/checkpoint/io/path.h"
#include "costep/checkpoint/parts/part.h"

namespace costep::checkpoint::detail {

/// These call `make_state` on each rank, where a failure reaches the others.
void save(const std::function<State()>& make_state,
          const std::filesystem::path& directory, const Communicator& comm);
SaveFuture async_save(const std::function<State()>& make_state,
                      const std::filesystem::path& directory,
                      const Communicator& comm);
void load(const std::function<State()>& make_state,
          const std::filesystem::path& directory, const Communicator& comm);

/// Adds the pieces with these names to a pool. Every rank calls it.
using Fetch = std::function<void(const std::set<std::string>&)>;

/// As load(), from memory. It stages the load with zeros for the pieces that
/// `pool` lacks, calls `fetch` for those, and stages it again.
void load_held(const std::function<State()>& make_state,
               const Manifest& manifest, const Pool& pool,
               const Communicator& comm, const Fetch& fetch);

/// Waits for this thread's last async_save(). If it `reports`, it throws an
/// error that the future has not thrown.
void await_background_save(bool reports);

/// Does now what this thread's exit would: waits for that save, prints such an
/// error, and frees the buffers.
void end_background_saves();

Value read(const std::filesystem::path& directory,
           const std::optional<std::vector<std::string>>& names,
           std::optional<std::int64_t> rank, const Communicator& alone);

/// Surveys `root`, and passes optimizers' policies on to their parameters.
inline Survey survey_of(Part& root) {
  Survey survey;
  root.survey("", std::nullopt, survey);
  for (const auto& [param, policy] : survey.trained) {
    const auto paths = survey.paths.find(param);
    if (paths != survey.paths.end() &&
        (policy == OnResize::kMean || policy == OnResize::kFirst)) {
      for (const std::string& path : paths->second) {
        survey.policies.emplace(path, *policy);
      }
    }
  }
  return survey;
}

/// Starts the message of a failure with `action` and `directory`.
auto naming(const char* action, const std::filesystem::path& directory,
            const auto& work) {
  try {
    return work();
  } catch (const CheckpointError& error) {
    fail(action, directory, ": ", error.what());
  } catch (const std::filesystem::filesystem_error& error) {
    fail(action, directory, ": ", error.what());
  }
}

/// Nests what an entry's own code throws in a CheckpointError, which is what
/// the other ranks get.
auto wrapping_errors(const char* action, const std::filesystem::path& directory,
                     const auto& work) {
  try {
    return work();
  } catch (const CheckpointError&) {
    throw;
  } catch (const UsageError&) {
    throw;
  } catch (const CommError&) {
    throw;
  } catch (const std::exception&) {
    std::throw_with_nested(CheckpointError(
        c10::str(action, directory, ": ",
                 costep::detail::message_of(std::current_exception()))));
  }
}

}  // namespace costep::checkpoint::detail
