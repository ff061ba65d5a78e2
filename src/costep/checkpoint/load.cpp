// Each rank reads and checks all that it needs before any rank changes
// anything. An object may still refuse its state, and then every rank undoes
// the load.

#include "costep/checkpoint/checkpoint.h"
#include "costep/checkpoint/format/resolve.h"
#include "costep/checkpoint/io/directory.h"
#include "costep/checkpoint/session.h"

namespace costep::checkpoint {
namespace detail {
namespace {

/// A checkpoint that no save replaces while this lives.
struct Opened {
  Opened(const std::filesystem::path& directory, const Communicator& comm)
      : lock(checked(directory), DirectoryLock::For::kLoading, comm.deadline()),
        manifest(read_manifest(directory)) {
    check_files(directory, manifest);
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

void load_from(const std::function<State()>& make_state,
               const std::filesystem::path& given, const Communicator& comm) {
  std::filesystem::path directory;
  State state;
  PartPtr root;
  Survey survey;
  std::optional<Opened> opened;
  comm.together([&] {
    directory = absolute_path(given);
    state = make_state();
    root = dict_part(state);
    survey = survey_of(*root);
    if (comm.leads()) {
      opened.emplace(directory, comm);
    }
  });
  const Manifest manifest =
      Manifest::parse(comm.broadcast(opened ? opened->manifest.dump() : ""));

  Reader reader(directory, manifest.id, manifest.files);
  Loading loading(reader, survey);
  run_phase(comm, loading, [&] {
    const auto wanted = [&](const std::string& name) {
      return std::ranges::count(state, name, &Entry::name) > 0;
    };
    root->load(
        resolve_entries(manifest, audience_of(survey, manifest, comm), wanted),
        loading);
  });
  opened.reset();
  try {
    run_phase(comm, loading, [&] { loading.apply(); });
  } catch (const std::exception&) {
    loading.undo();
    throw;
  }
}

Value read_from(const std::filesystem::path& directory,
                const std::optional<std::vector<std::string>>& names,
                std::optional<std::int64_t> rank, const Communicator& alone) {
  const Opened opened(absolute_path(directory), alone);
  const Manifest& manifest = opened.manifest;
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

}  // namespace

void load(const std::function<State()>& make_state,
          const std::filesystem::path& directory, const Communicator& comm) {
  naming("cannot load ", directory,
         [&] { load_from(make_state, directory, comm); });
}

Value read(const std::filesystem::path& directory,
           const std::optional<std::vector<std::string>>& names,
           std::optional<std::int64_t> rank, const Communicator& alone) {
  return naming("cannot load ", directory,
                [&] { return read_from(directory, names, rank, alone); });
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
  if (detail::has_lost_manifest(detail::absolute_path(directory))) {
    detail::fail(directory / detail::kManifestName,
                 " is missing, but other files of a checkpoint are there; "
                 "restore it, or remove them to start anew");
  }
  return detail::has_manifest(directory);
}

}  // namespace costep::checkpoint
