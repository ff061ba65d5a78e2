#pragma once

#include "costep/checkpoint/format/merge.h"
#include "costep/checkpoint/guards.h"
#include "costep/checkpoint/io/directory.h"
#include "costep/checkpoint/session.h"

namespace costep::checkpoint::detail {

/// The stages of one save, which every rank runs in this order. An error on one
/// rank is an error on all.
class Save {
 public:
  /// Looks at the state, and refuses one that must not be saved now. Without a
  /// directory, skip open(), and end with finish_in_memory().
  Save(const std::function<State()>& make_state,
       const std::optional<std::filesystem::path>& directory,
       const Communicator& comm);

  /// Begins a draft in the directory.
  void open(const Communicator& comm);

  /// Turns the state into a tree, and has remote owners write their files. With
  /// `buffers` it copies the tensors into those. It then has nothing more of
  /// the user's, so that any thread can finish the save at any time.
  void capture(const Communicator& comm,
               std::vector<at::Tensor>* buffers = nullptr);

  /// Writes, and replaces the directory's checkpoint.
  void finish(const Communicator& comm);

  struct Held {
    Json tree;    ///< of the whole job
    Pool pieces;  ///< this rank's
    Survey survey;
  };

  Held finish_in_memory(const Communicator& comm);

 private:
  Merged merge_on_leader(const Communicator& comm);
  Json describe_rank(const Communicator& comm);

  std::filesystem::path directory_;
  PartPtr root_;
  Survey survey_;
  std::optional<Draft> draft_;  // on rank 0
  std::string id_;
  std::optional<Writer> writer_;
  Json tree_;
  std::vector<ReplicatedWeight> replicated_;
};

}  // namespace costep::checkpoint::detail
