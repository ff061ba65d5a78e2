// Each rank describes its state, with a checksum for each tensor. Rank 0 merges
// the descriptions and tells each rank what to write. Once all have written, it
// commits the manifest.

#include "costep/checkpoint/checkpoint.h"
#include "costep/checkpoint/format/merge.h"
#include "costep/checkpoint/guards.h"
#include "costep/checkpoint/io/directory.h"
#include "costep/checkpoint/session.h"

namespace costep::checkpoint {
namespace detail {
namespace {

Json describe_rank(Part& root, const Survey& survey, Writer& writer,
                   const Communicator& comm) {
  Saving saving{writer, survey};
  Json tree = root.save("", saving);
  if (comm.size() == 1) {
    writer.write_all(tree);
  }
  Policies policies = survey.policies;
  policies.insert(writer.policies().begin(), writer.policies().end());
  Json::Object named;
  for (const auto& [path, policy] : policies) {
    named.emplace_back(path, name_of(policy));
  }
  return Json::Object{{"tree", std::move(tree)},
                      {"policies", std::move(named)}};
}

Merged merge_ranks(const std::vector<std::string>& descriptions,
                   const Survey& survey) {
  std::vector<Json> trees;
  Policies policies;
  for (const std::string& text : descriptions) {
    const Json description = Json::parse(text);
    trees.push_back(description.at("tree"));
    for (const auto& [path, name] : description.at("policies").object()) {
      policies.emplace(path, policy_named(name.text()));
    }
  }
  return merge(std::move(trees), policies, survey.generators);
}

/// Leaves out what an owner has written for one rank and again for another.
Json::Object files_of(Json& tree, const std::vector<std::string>& reports) {
  std::set<std::string> used;
  for_each_piece(tree,
                 [&](const Record&, Piece& piece) { used.insert(piece.file); });
  Json::Object files;
  for (const std::string& text : reports) {
    const Json report = Json::parse(text);
    std::ranges::copy_if(
        report.object(), std::back_inserter(files),
        [&](const auto& file) { return used.contains(file.first); });
  }
  return files;
}

void save_to(const std::function<State()>& make_state,
             const std::filesystem::path& given, const Communicator& comm) {
  std::filesystem::path directory;
  PartPtr root;
  Survey survey;
  std::optional<Draft> draft;
  comm.together([&] {
    directory = absolute_path(given);
    root = dict_part(make_state());
    survey = survey_of(*root);
    std::ranges::for_each(survey.before_save,
                          [](const auto& check) { check(); });
  });
  require_alike_replicas(survey, comm);
  comm.together([&] {
    if (comm.leads()) {
      draft.emplace(directory, comm.deadline());
    }
  });
  const std::string id = comm.broadcast(draft ? draft->id() : "");

  Writer writer(directory, id, file_of_rank(comm.rank()), comm.size() > 1);
  std::string description;
  comm.together([&] {
    check_shared(directory, id);
    description = describe_rank(*root, survey, writer, comm).dump();
  });
  const auto descriptions = comm.gather(std::move(description));
  Merged merged;
  comm.together([&] { merged = merge_ranks(descriptions, survey); });

  const Json keys = Json::parse(comm.broadcast(Json(merged.keys).dump()));
  comm.together([&] { writer.write(keys.array().at(comm.rank()).array()); });
  const auto reports = comm.gather(Json(writer.files()).dump());
  comm.together([&] {
    if (draft) {
      Json::Object files = files_of(merged.tree, reports);
      draft->commit(
          {id, comm.size(), std::move(files), std::move(merged.tree)});
      draft.reset();
    }
  });
}

}  // namespace

void save(const std::function<State()>& make_state,
          const std::filesystem::path& directory, const Communicator& comm) {
  naming("cannot save to ", directory,
         [&] { save_to(make_state, directory, comm); });
}

}  // namespace detail

void save(const State& state, const std::filesystem::path& directory,
          const Group& group) {
  detail::wrapping_errors("cannot save to ", directory, [&] {
    detail::save([&] { return state; }, directory, detail::Communicator(group));
  });
}

void save(const State& state, const std::filesystem::path& directory) {
  detail::wrapping_errors("cannot save to ", directory, [&] {
    detail::save([&] { return state; }, directory, detail::Communicator());
  });
}

}  // namespace costep::checkpoint
