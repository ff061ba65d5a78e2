// Each rank reads and checks all that it needs before any rank changes
// anything. An object may still refuse its state, and then every rank undoes
// the load.
//
// Where locks do not work, a save can replace the checkpoint while it is being
// read. The reading then starts again.

#include "costep/checkpoint/checkpoint.h"
#include "costep/checkpoint/format/resolve.h"
#include "costep/checkpoint/io/directory.h"
#include "costep/checkpoint/session.h"

namespace costep::checkpoint {
namespace detail {
namespace {

/// Runs `read`, and returns whether it has failed because a save has replaced
/// the checkpoint with `id`.
bool is_overtaken(const std::filesystem::path& directory, const std::string& id,
                  Deadline& deadline, const auto& read) {
  try {
    read();
    return false;
  } catch (const CheckpointError&) {
    refresh(directory);
    if (read_manifest(directory).id == id) {
      throw;
    }
  }
  if (deadline.expired()) {
    fail("another job has kept replacing it for ", deadline.seconds(), " s");
  }
  return true;
}

/// A checkpoint that, where locks work, no save replaces while this lives.
struct Opened {
  Opened(const std::filesystem::path& directory, Deadline& deadline,
         const Communicator& comm)
      : lock(checked(directory),
             comm.takes_turns ? DirectoryLock::For::kLoading
                              : DirectoryLock::For::kNothing,
             deadline) {
    do {
      manifest = read_manifest(directory);
    } while (is_overtaken(directory, manifest.id, deadline,
                          [&] { check_files(directory, manifest); }));
  }

  static std::filesystem::path checked(const std::filesystem::path& directory) {
    if (!checkpoint::exists(directory)) {
      fail("there is no checkpoint: ", directory / kManifestName,
           " is missing");
    }
    return directory;
  }

  DirectoryLock lock;
  Manifest manifest;
};

/// The entries as `audience` sees them, or null where they are not `wanted`.
Json::Object resolve_entries(const Manifest& manifest, const Audience& audience,
                             const auto& wanted) {
  Json::Object entries;
  for (const auto& [key, node] : manifest.state.object()) {
    entries.emplace_back(
        key, wanted(unescape_key(key)) ? resolve(node, key, audience) : Json());
  }
  return entries;
}

Audience audience_of(const Survey& survey, const Manifest& manifest,
                     const Communicator& comm) {
  Audience audience{comm.rank(), comm.size(), manifest.ranks, survey.policies};
  audience.generators = survey.generators;
  // An optimizer that declares nothing would never bring replicas together.
  audience.replicas = survey.undeclared;
  for (const auto& [param, policy] : survey.trained) {
    if (const auto paths = survey.paths.find(param);
        !policy && paths != survey.paths.end()) {
      audience.replicas.insert(paths->second.begin(), paths->second.end());
    }
  }
  return audience;
}

/// Runs a phase of `loading` on all ranks, and names the entry that fails.
void run_phase(const Communicator& comm, const Loading& loading,
               const auto& work) {
  const auto name_entry = [&](const std::exception& error) {
    fail(loading.path.empty() ? "" : "entry '" + loading.path + "': ",
         error.what());
  };
  comm.together([&] {
    try {
      work();
    } catch (const CheckpointError& error) {
      name_entry(error);
    } catch (const UsageError& error) {
      name_entry(error);
    }
  });
}

/// A rank may lack saved names only as a stage of a pipeline: some other rank
/// has each of them, and none has all.
void require_all_claimed(const Communicator& comm, const Loading& loading) {
  Json::Object own;
  bool lacks_any = false;
  for (const auto& [path, names] : loading.lacking) {
    own.emplace_back(path, Json::Array(names.begin(), names.end()));
    lacks_any |= !names.empty();
  }
  if (!comm.any(lacks_any)) {
    return;
  }
  const auto reports = comm.gather(Json(own).dump());
  comm.together([&] {
    std::map<std::string, int> loaders;
    std::set<std::string> whole;
    std::map<std::pair<std::string, std::string>, int> lackers;
    for (const std::string& text : reports) {
      const Json report = Json::parse(text);
      for (const auto& [path, names] : report.object()) {
        ++loaders[path];
        if (names.array().empty()) {
          whole.insert(path);
        }
        for (const Json& name : names.array()) {
          ++lackers[{path, name.text()}];
        }
      }
    }
    for (const auto& [lacked, count] : lackers) {
      const bool is_nowhere = count == loaders[lacked.first];
      if (is_nowhere || whole.contains(lacked.first)) {
        fail("entry '", lacked.first, "': the checkpoint has '", lacked.second,
             "', but the model does not, on ",
             is_nowhere ? "any rank" : "some ranks");
      }
    }
  });
}

/// The objects that one attempt loads into.
struct Target {
  explicit Target(State entries)
      : state(std::move(entries)),
        root(dict_part(state)),
        survey(survey_of(*root)) {}

  void stage(const Manifest& manifest, Loading& loading,
             const Communicator& comm) const {
    const auto wanted = [&](const std::string& name) {
      return std::ranges::count(state, name, &Entry::name) > 0;
    };
    root->load(
        resolve_entries(manifest, audience_of(survey, manifest, comm), wanted),
        loading);
  }

  State state;
  PartPtr root;
  Survey survey;
};

void apply_on_all(const Communicator& comm, Loading& loading) {
  require_all_claimed(comm, loading);
  try {
    run_phase(comm, loading, [&] { loading.apply(); });
  } catch (const std::exception&) {
    loading.undo();
    throw;
  }
}

/// Returns false, with nothing changed, if it has to be called again.
bool load_from(const std::function<State()>& make_state,
               const std::filesystem::path& given, const Communicator& comm,
               Deadline& deadline) {
  std::filesystem::path directory;
  std::unique_ptr<Target> target;
  std::optional<Opened> opened;
  comm.together([&] {
    await_background_save(/*reports=*/false);
    directory = absolute_path(given);
    target = std::make_unique<Target>(make_state());
    if (comm.leads()) {
      opened.emplace(directory, deadline, comm);
    }
  });
  const Manifest manifest =
      Manifest::parse(comm.broadcast(opened ? opened->manifest.dump() : ""));

  Reader reader(directory, manifest.id, manifest.files);
  Loading loading(reader, target->survey, comm.size() > 1);
  bool overtaken = false;
  run_phase(comm, loading, [&] {
    overtaken = is_overtaken(directory, manifest.id, deadline,
                             [&] { target->stage(manifest, loading, comm); });
  });
  opened.reset();
  if (comm.any(overtaken)) {
    return false;
  }
  apply_on_all(comm, loading);
  return true;
}

Value entries_of(const std::filesystem::path& directory,
                 const Manifest& manifest,
                 const std::optional<std::vector<std::string>>& names,
                 std::optional<std::int64_t> rank) {
  if (rank && (*rank < 0 || *rank >= manifest.ranks)) {
    fail("it has no rank ", *rank, "; the last is ", manifest.ranks - 1);
  }
  const Audience audience{.rank = rank.value_or(0),
                          .ranks = manifest.ranks,
                          .saved_ranks = manifest.ranks,
                          .is_outsider = !rank};
  const auto wanted = [&](const std::string& name) {
    return !names || std::ranges::count(*names, name) > 0;
  };
  const Value state = Reader(directory, manifest.id, manifest.files)
                          .decode(resolve_entries(manifest, audience, wanted));
  if (!std::holds_alternative<Value::Dict>(state.data)) {
    fail("the manifest's state is not a dict of entries");
  }
  Value::Dict entries = state.as<Value::Dict>();
  std::erase_if(entries,
                [&](const auto& entry) { return !wanted(entry.first); });
  for (const std::string& name : names.value_or(std::vector<std::string>())) {
    if (manifest.state.find(escape_key(name)) == nullptr) {
      fail("the checkpoint has no entry '", name, "'");
    }
  }
  return entries;
}

Value read_from(const std::filesystem::path& directory,
                const std::optional<std::vector<std::string>>& names,
                std::optional<std::int64_t> rank, const Communicator& alone) {
  Deadline deadline = alone.deadline();
  while (true) {
    const Opened opened(directory, deadline, alone);
    Value entries;
    if (!is_overtaken(directory, opened.manifest.id, deadline, [&] {
          entries = entries_of(directory, opened.manifest, names, rank);
        })) {
      return entries;
    }
  }
}

}  // namespace

void load(const std::function<State()>& make_state,
          const std::filesystem::path& directory, const Communicator& comm) {
  naming("cannot load ", directory, [&] {
    Deadline deadline = comm.deadline();
    while (!load_from(make_state, directory, comm, deadline)) {
    }
  });
}

void load_held(const std::function<State()>& make_state,
               const Manifest& manifest, const Pool& pool,
               const Communicator& comm, const Fetch& fetch) {
  std::unique_ptr<Target> target;
  comm.together([&] { target = std::make_unique<Target>(make_state()); });
  while (true) {
    Reader reader(pool);
    Loading loading(reader, target->survey, comm.size() > 1);
    run_phase(comm, loading, [&] {
      try {
        target->stage(manifest, loading, comm);
      } catch (const Error&) {
        if (reader.missing().empty()) {  // or else it has refused the zeros
          throw;
        }
      }
    });
    if (!comm.any(!reader.missing().empty())) {
      apply_on_all(comm, loading);
      return;
    }
    fetch(reader.missing());
  }
}

Value read(const std::filesystem::path& directory,
           const std::optional<std::vector<std::string>>& names,
           std::optional<std::int64_t> rank, const Communicator& alone) {
  await_background_save(/*reports=*/false);
  return naming("cannot load ", directory, [&] {
    return read_from(absolute_path(directory), names, rank, alone);
  });
}

}  // namespace detail

void load(const State& state, const std::filesystem::path& directory,
          const Group& group) {
  detail::wrapping_errors("cannot load ", directory, [&] {
    detail::load([&] { return state; }, directory, detail::Communicator(group));
  });
}

void load(const State& state, const std::filesystem::path& directory) {
  detail::wrapping_errors("cannot load ", directory, [&] {
    detail::load([&] { return state; }, directory, detail::Communicator());
  });
}

Value read(const std::filesystem::path& directory,
           const std::optional<std::vector<std::string>>& names,
           std::optional<std::int64_t> rank) {
  return detail::read(directory, names, rank, detail::Communicator());
}

bool exists(const std::filesystem::path& directory) {
  detail::await_background_save(/*reports=*/false);
  const std::filesystem::path path = detail::absolute_path(directory);
  detail::refresh(path);
  if (detail::has_lost_manifest(path)) {
    detail::fail(path / detail::kManifestName,
                 " is missing, but other files of a checkpoint are there; "
                 "restore it, or remove them to start anew");
  }
  return detail::has_manifest(path);
}

}  // namespace costep::checkpoint
