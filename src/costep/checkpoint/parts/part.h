#pragma once

// A state is a tree of *parts*, one for each object in it. Each save and load
// begins with a *survey*, in which the parts tell each other what they must
// know: an optimizer finds the names of its parameters in the models' survey.
//
// A save then turns each part into a node (format/tree.h). A load gives each
// part its node, which the part reads, checks and *stages* as a Change. Once
// every rank has staged all, the changes are applied. If one fails, each that
// has begun is undone.

#include <unordered_map>

#include "costep/checkpoint/entry.h"
#include "costep/checkpoint/io/reader.h"
#include "costep/checkpoint/io/writer.h"
#include "costep/detail/checkpoint/remote.h"

namespace costep {
class Group;
}

namespace costep::checkpoint::detail {

/// What the entries of a state need to know of each other.
struct Survey {
  Policies policies;

  /// The paths of each tensor of the models, by its TensorImpl.
  std::unordered_map<const void*, std::vector<std::string>> paths;

  /// Those tensors that are no buffers and have no policy, by path.
  std::vector<std::pair<std::string, at::Tensor>> weights;

  /// The optimizers' parameters, each with its optimizer's policy.
  std::vector<std::pair<const void*, std::optional<OnResize>>> trained;

  /// Each refuses a state that must not be saved now.
  std::vector<std::function<void()>> before_save;

  /// By path, the optimizers' Placement::is_divided_among(). A save keeps those
  /// of which every rank says so.
  std::map<std::string, std::function<bool(const Group&)>> divided;

  /// The paths of the optimizers that have no policy.
  Paths undeclared;

  /// The paths of the random number generators.
  Paths generators;

  /// By path, a digest of the names in each model.
  std::map<std::string, std::int64_t> models;
};

/// The save of one process.
struct Saving {
  Writer& writer;
  const Survey& survey;
};

/// The load of one process, which changes nothing until all of it is staged.
class Loading {
 public:
  Loading(Reader& files, const Survey& entries, bool with_peers = false)
      : reader(files), survey(entries), has_peers(with_peers) {}

  /// Models go first, since other state may be derived from their weights.
  void stage(Change change, bool is_model = false);

  /// Holds `part` for as long as the changes that it stages.
  Part& keep(PartPtr part) { return *kept_.emplace_back(std::move(part)); }

  void apply();

  /// Takes back whatever apply() has begun.
  void undo();

  Reader& reader;
  const Survey& survey;

  /// Whether other ranks load too, and may have what this one lacks.
  const bool has_peers;

  /// By the path of each model and optimizer, the saved names that it lacks.
  std::map<std::string, std::vector<std::string>> lacking;

  /// Of the entry that is being staged or applied, for messages.
  std::string path;

 private:
  struct Staged {
    std::string path;
    Change change;
  };

  std::vector<PartPtr> kept_;
  std::vector<Staged> staged_;
  std::size_t models_ = 0;
  std::size_t begun_ = 0;
};

/// Saves and loads one kind of object.
class Part {
 public:
  virtual ~Part() = default;

  /// Comes before each of the others. `policy` is the innermost declared.
  virtual void survey(const std::string& /*path*/,
                      std::optional<OnResize> /*policy*/, Survey& /*found*/) {}

  virtual Json save(const std::string& path, Saving& saving) = 0;

  /// Reads and checks a resolved node, and stages the changes.
  virtual void load(const Json& node, Loading& loading) = 0;

  /// Takes the place of load() for a wrapper's own entry, if the checkpoint was
  /// saved without that wrapper.
  virtual void start_afresh(Loading& /*loading*/) {}
};

}  // namespace costep::checkpoint::detail
