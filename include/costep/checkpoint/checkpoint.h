#pragma once

#include <filesystem>

#include "costep/checkpoint/entry.h"
#include "costep/checkpoint/error.h"

namespace costep {
class Group;
}

namespace costep::checkpoint {

/// Replaces the checkpoint in `directory`, or else leaves it whole. Every rank
/// of `group` calls this, between two steps, and writes a share. An error on
/// one rank is an error on all.
///
///     const checkpoint::State state{
///         {"model", net}, {"optimizer", optimizer}, {"step", step}};
///     if (checkpoint::exists(directory)) {
///       checkpoint::load(state, directory, world);
///     }
///     ...
///     checkpoint::save(state, directory, world);
void save(const State& state, const std::filesystem::path& directory,
          const Group& group);

/// Restores the objects of `state` on every rank of `group`, or else on none.
/// The checkpoint may have more entries, and may come from any number of ranks,
/// any placement of the optimizer, and either language.
void load(const State& state, const std::filesystem::path& directory,
          const Group& group);

/// The same two, in this process alone.
void save(const State& state, const std::filesystem::path& directory);
void load(const State& state, const std::filesystem::path& directory);

/// Whether a save to `directory` has ever been completed. Refuses a directory
/// that has the tensors of a checkpoint, but has lost its manifest.
bool exists(const std::filesystem::path& directory);

/// A dict of the entries in `names`, or of all, with whole tensors, as `rank`
/// saved them. Without a rank, a value that differs by rank is merged if it was
/// declared so, and otherwise refused.
Value read(const std::filesystem::path& directory,
           const std::optional<std::vector<std::string>>& names = std::nullopt,
           std::optional<std::int64_t> rank = std::nullopt);

}  // namespace costep::checkpoint
