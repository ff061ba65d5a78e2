#pragma once

#include <filesystem>
#include <memory>

#include "costep/checkpoint/entry.h"
#include "costep/checkpoint/error.h"

namespace costep {
class Group;
}

namespace costep::checkpoint {

class SaveFuture;

namespace detail {

struct BackgroundSave;

/// As result(), but the error still counts as one that nobody has seen.
void peek(const SaveFuture& future);

}  // namespace detail

/// The outcome of async_save().
class SaveFuture {
 public:
  explicit SaveFuture(std::shared_ptr<detail::BackgroundSave> save)
      : save_(std::move(save)) {}

  /// Whether the save has ended, well or badly.
  bool done() const;

  /// Waits for that, and throws the save's error if it had one.
  void result() const;

 private:
  friend void detail::peek(const SaveFuture& future);

  std::shared_ptr<detail::BackgroundSave> save_;
};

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

/// As save(), but returns once it has copied the state, and writes the copy
/// while training goes on. Later calls of this thread reuse the copy's memory.
///
/// This thread's next save or load waits for it, and so does its exit. An error
/// that result() has not thrown by then is thrown by the next save.
SaveFuture async_save(const State& state,
                      const std::filesystem::path& directory,
                      const Group& group);

/// Restores the objects of `state` on every rank of `group`, or else on none.
/// The checkpoint may have more entries, and may come from any number of ranks,
/// any placement of the optimizer, and either language.
void load(const State& state, const std::filesystem::path& directory,
          const Group& group);

/// The same three, in this process alone.
void save(const State& state, const std::filesystem::path& directory);
SaveFuture async_save(const State& state,
                      const std::filesystem::path& directory);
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
