#pragma once

// A checkpoint is its manifest, and the files that the manifest lists. A save
// writes files under new names, and then renames a new manifest over the old.
// So at any moment the directory holds one whole checkpoint, and perhaps files
// that nothing lists, which the next save removes.
//
// Locks make jobs take turns, but safety does not rest on them, since NFS keeps
// a directory's lock within one host. A save first creates an empty draft of
// its manifest, and can commit only by renaming that file. So to remove the
// files of another save, we remove its draft, and only then read the manifest:
// a save that is not the checkpoint by then never will be.
//
// Until its first save is complete, a directory has a mark. That tells the
// files of an unfinished save from those of a checkpoint that has lost its
// manifest.

#include <set>

#include "costep/base/deadline.h"
#include "costep/checkpoint/format/manifest.h"
#include "costep/checkpoint/io/file.h"

namespace costep::checkpoint::detail {

using costep::detail::Deadline;

/// Keeps saves to a directory apart from each other and from loads, where the
/// file system has locks.
class DirectoryLock {
 public:
  enum class For : std::uint8_t { kLoading, kSaving, kNothing };

  DirectoryLock(const std::filesystem::path& directory, For purpose,
                Deadline deadline);
  DirectoryLock(const DirectoryLock&) = delete;
  DirectoryLock& operator=(const DirectoryLock&) = delete;
  ~DirectoryLock();

 private:
  File directory_;
};

bool has_manifest(const std::filesystem::path& directory);

/// Whether `directory` has the files of a checkpoint, but not its manifest.
bool has_lost_manifest(const std::filesystem::path& directory);

Manifest read_manifest(const std::filesystem::path& directory);

/// Refuses unless each file of `manifest` is there, with the right size.
void check_files(const std::filesystem::path& directory,
                 const Manifest& manifest);

/// Refuses unless this process sees, in `directory`, the Draft with `id`.
void check_shared(const std::filesystem::path& directory,
                  const std::string& id);

/// A save in progress. Unless it is committed, it takes its files with it.
class Draft {
 public:
  /// Makes the directory if need be, and ends every earlier save to it.
  Draft(const std::filesystem::path& directory, Deadline deadline,
        bool takes_turns);
  Draft(const Draft&) = delete;
  Draft& operator=(const Draft&) = delete;
  ~Draft();

  const std::string& id() const { return id_; }

  /// Replaces the directory's checkpoint. The files must have been synced.
  void commit(const Manifest& manifest);

 private:
  std::filesystem::path directory_;
  DirectoryLock lock_;
  std::string id_;
  std::set<std::string> earlier_;  // the files that were there at the start
  File manifest_;
  bool is_committed_ = false;
};

}  // namespace costep::checkpoint::detail
