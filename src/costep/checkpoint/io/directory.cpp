#include "costep/checkpoint/io/directory.h"

#include <sys/file.h>

#include <random>
#include <thread>

#include "costep/checkpoint/format/checksum.h"

namespace costep::checkpoint::detail {
namespace {

namespace fs = std::filesystem;

// A save that fails leaves the mark, since a rank or an owner that has not
// heard of the failure may still create its file.
constexpr const char* kPendingName = "costep-checkpoint.pending";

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

std::set<std::string> listed_files(const Manifest& manifest) {
  std::set<std::string> names;
  for (const auto& file : manifest.files.object()) {
    names.insert(data_file_name(manifest.id, file.first));
  }
  return names;
}

std::set<std::string> files_in_use(const fs::path& directory) {
  if (!has_manifest(directory) && !has_lost_manifest(directory)) {
    return {};
  }
  try {
    return listed_files(read_manifest(directory));
  } catch (const NewerFormat&) {
    throw;
  } catch (const CheckpointError&) {
    // They may be worth salvaging, until a new checkpoint is complete.
    return generated_files(directory);
  }
}

}  // namespace

DirectoryLock::DirectoryLock(const fs::path& directory, For purpose,
                             Deadline deadline)
    : directory_(File::open_directory(directory)) {
  const int mode = purpose == For::kSaving ? LOCK_EX : LOCK_SH;
  while (flock(directory_.descriptor(), mode | LOCK_NB) != 0 &&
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
  const std::string text = file.read(0, file.size());
  try {
    return Manifest::parse(text);
  } catch (const NewerFormat& error) {
    throw NewerFormat(c10::str(path, " is too new: ", error.what()));
  } catch (const CheckpointError& error) {
    fail(path, " is damaged: ", error.what());
  }
}

void check_files(const fs::path& directory, const Manifest& manifest) {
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
  if (std::error_code error; !fs::exists(directory / draft_name(id), error)) {
    fail(directory, " is not the directory that rank 0 saves to; all that ",
         "write need the same path, on a file system that they share");
  }
}

Draft::Draft(const fs::path& directory, Deadline deadline)
    : directory_(make_directories(directory)),
      lock_(directory, DirectoryLock::For::kSaving, deadline),
      id_(random_id()),
      kept_(files_in_use(directory)),
      manifest_([&] {
        if (kept_.empty() && !has_manifest(directory) &&
            !is_present(directory / kPendingName)) {
          File::create(directory / kPendingName);
        }
        // The mark must be durable before any file comes, and the present
        // manifest before its forerunner's files go.
        File::open_directory(directory).sync();
        sweep();
        return File::create(directory / draft_name(id_));
      }()) {}

void Draft::commit(const Manifest& manifest) {
  check_files(directory_, manifest);
  const std::string text = manifest.dump();
  std::set<std::string> files = listed_files(Manifest::parse(text));
  manifest_.write(text);
  manifest_.sync();
  const File directory = File::open_directory(directory_);
  directory.sync();
  const fs::path draft = directory_ / draft_name(id_);
  std::error_code error;
  fs::rename(draft, directory_ / kManifestName, error);
  // Until the next sync either manifest may be the one on the disk. A network
  // file system can even report a rename as failed that has happened.
  if (!error || !fs::exists(draft)) {
    kept_.insert(files.begin(), files.end());
  }
  if (error) {
    fail("could not rename ", draft, ": ", error.message());
  }
  directory.sync();
  kept_ = std::move(files);
  unlink((directory_ / kPendingName).c_str());  // or else the next save will
}

void Draft::sweep() const {
  for (const std::string& name : generated_files(directory_)) {
    if (!kept_.contains(name)) {
      unlink((directory_ / name).c_str());  // or else the next save will
    }
  }
}

}  // namespace costep::checkpoint::detail
