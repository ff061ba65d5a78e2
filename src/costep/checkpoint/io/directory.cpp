#include "costep/checkpoint/io/directory.h"

#include <sys/file.h>

#include <map>
#include <optional>
#include <random>
#include <thread>

#include "costep/checkpoint/format/checksum.h"
#include "costep/checkpoint/io/path.h"

namespace costep::checkpoint::detail {
namespace {

namespace fs = std::filesystem;

// A save that fails leaves the mark, since a rank or an owner that has not
// heard of the failure may still create its file.
constexpr const char* kPendingName = "costep-checkpoint.pending";

constexpr const char* kOvertaken = "another job has begun a later save there";

/// Any doubt is an error: a job that wrongly started anew would overwrite it.
bool is_present(const fs::path& path) {
  std::error_code error;
  const fs::file_status status = fs::symlink_status(path, error);
  if (!fs::status_known(status)) {
    fail("could not examine ", path, ": ", error.message());
  }
  return fs::exists(status);
}

/// Like fs::create_directories, but durable.
fs::path make_directories(const fs::path& directory) {
  std::error_code error;
  if (!fs::exists(directory, error) && directory.has_relative_path()) {
    const fs::path parent = directory.parent_path();
    make_directories(parent);
    if (fs::create_directory(directory, error); error) {
      fail("could not create ", directory, ": ", error.message());
    }
    File::open_directory(parent).sync();
  }
  return directory;
}

std::string random_id() {
  std::random_device device;
  const std::array<std::uint32_t, 2> words{device(), device()};
  return to_hex({reinterpret_cast<const char*>(words.data()), sizeof(words)});
}

std::set<std::string> generated_files(const fs::path& directory) {
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(directory, error), end;
       !error && entry != end; entry.increment(error)) {
    if (std::string name = entry->path().filename(); is_generated_name(name)) {
      names.insert(std::move(name));
    }
  }
  return names;
}

/// The files that the directory's manifest lists. Empty if that is damaged or
/// lost: then any may be worth salvaging, until a new checkpoint is complete.
std::optional<std::set<std::string>> files_in_use(
    const fs::path& directory) try {
  std::set<std::string> names;
  refresh(directory);
  if (has_manifest(directory) || has_lost_manifest(directory)) {
    const Manifest manifest = read_manifest(directory);
    for (const auto& file : manifest.files.object()) {
      names.insert(data_file_name(manifest.id, file.first));
    }
  }
  return names;
} catch (const NewerFormat&) {
  throw;
} catch (const CheckpointError&) {
  return std::nullopt;
}

/// Ends the saves that the files with `names` belong to, and removes those of
/// the files that the checkpoint does not need. The next save tries again
/// whatever cannot be removed.
void sweep(const fs::path& directory, const std::set<std::string>& names) {
  std::map<std::string_view, bool> has_ended;  // by id
  for (const std::string& name : names) {
    if (const std::string_view id = id_in(name); !has_ended.contains(id)) {
      const fs::path draft = directory / draft_name(id);
      has_ended[id] = unlink(draft.c_str()) == 0 || errno == ENOENT;
    }
  }
  const auto in_use = files_in_use(directory);
  // That manifest must be durable before its forerunner's files go.
  File::open_directory(directory).sync();
  for (const std::string& name : names) {
    if (in_use && !in_use->contains(name) && has_ended[id_in(name)]) {
      unlink((directory / name).c_str());
    }
  }
}

}  // namespace

DirectoryLock::DirectoryLock(const fs::path& directory, For purpose,
                             Deadline deadline)
    : directory_(File::open_directory(directory)) {
  const int mode = purpose == For::kSaving ? LOCK_EX : LOCK_SH;
  while (purpose != For::kNothing &&
         flock(directory_.descriptor(), mode | LOCK_NB) != 0 &&
         errno == EWOULDBLOCK) {
    if (deadline.expired()) {
      fail("another job has been using it for ", deadline.seconds(), " s");
    }
    std::this_thread::sleep_for(Deadline::kSlice);
  }
}

// Closing would not release it if a forked child shared the descriptor.
DirectoryLock::~DirectoryLock() { flock(directory_.descriptor(), LOCK_UN); }

bool has_manifest(const fs::path& directory) {
  return is_present(directory / kManifestName);
}

// In this order, so that a first save that is going on cannot mislead it: that
// makes the mark, the files and the manifest, and then removes the mark.
bool has_lost_manifest(const fs::path& directory) {
  return !generated_files(directory).empty() &&
         !is_present(directory / kPendingName) && !has_manifest(directory);
}

Manifest read_manifest(const fs::path& directory) {
  const fs::path path = directory / kManifestName;
  const File file = File::open(path);
  try {
    check_size(file.size(), [&](std::int64_t offset, std::int64_t bytes) {
      return file.read(offset, bytes);
    });
    return Manifest::parse(file.read(0, file.size()));
  } catch (const NewerFormat& error) {
    throw NewerFormat(c10::str(path, " is too new: ", error.what()));
  } catch (const CheckpointError& error) {
    fail(path, " was edited or damaged: ", error.what());
  }
}

void check_files(const fs::path& directory, const Manifest& manifest) {
  refresh(directory);
  for (const auto& [file, facts] : manifest.files.object()) {
    const fs::path path = directory / data_file_name(manifest.id, file);
    const std::int64_t bytes = File::open(path).size();
    if (bytes != facts.at("bytes").count()) {
      fail(path, " is damaged: it has ", bytes, " bytes instead of ",
           facts.at("bytes").count());
    }
  }
}

void check_shared(const fs::path& directory, const std::string& id) {
  refresh(directory);
  if (std::error_code error; !fs::exists(directory / draft_name(id), error)) {
    fail(directory, " is not the directory that rank 0 saves to, or ",
         kOvertaken, "; all that write need the same path, on a file system ",
         "that they share");
  }
}

Draft::Draft(const fs::path& directory, Deadline deadline, bool takes_turns)
    : directory_(make_directories(directory)),
      lock_(directory,
            takes_turns ? DirectoryLock::For::kSaving
                        : DirectoryLock::For::kNothing,
            deadline),
      id_(random_id()),
      earlier_(generated_files(directory)),
      manifest_([&] {
        if (!has_lost_manifest(directory)) {
          if (!has_manifest(directory)) {
            File::touch(directory / kPendingName);
          }
          sweep(directory, earlier_);  // which also makes the mark durable
        }
        return File::create(directory / draft_name(id_));
      }()) {}

Draft::~Draft() {
  // The files of a save that was never committed can go in any case.
  const bool was_draft = unlink((directory_ / draft_name(id_)).c_str()) == 0;
  std::set<std::string> names =
      is_committed_ ? earlier_ : std::set<std::string>();
  for (const std::string& name : generated_files(directory_)) {
    if (id_in(name) == id_ && was_draft) {
      unlink((directory_ / name).c_str());
    } else if (id_in(name) == id_) {
      names.insert(name);
    }
  }
  try {
    if (!names.empty()) {
      sweep(directory_, names);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The next save tries again.
  }
}

void Draft::commit(const Manifest& manifest) {
  const fs::path draft = directory_ / draft_name(id_);
  const File directory = File::open_directory(directory_);
  std::error_code error;
  try {
    check_files(directory_, manifest);
    const std::string text = manifest.dump();
    Manifest::parse(text);  // so that what is saved will load
    manifest_.write(text);
    manifest_.sync();
    directory.sync();
    if (fs::rename(draft, directory_ / kManifestName, error); error) {
      fail("could not rename ", draft, ": ", error.message());
    }
  } catch (const CheckpointError& cause) {
    if (is_present(draft)) {
      throw;
    }
    fail(kOvertaken, ", or has removed this one's files: ", cause.what());
  }
  directory.sync();
  is_committed_ = true;
  unlink((directory_ / kPendingName).c_str());  // or else the next save will
}

}  // namespace costep::checkpoint::detail
