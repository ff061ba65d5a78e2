// Each rank describes its state, with a checksum for each tensor. Rank 0 merges
// the descriptions and tells each rank what to write. Once all have written, it
// commits the manifest.

#include "costep/checkpoint/save.h"

namespace costep::checkpoint {
namespace detail {
namespace {

Merged merge_ranks(const std::vector<std::string>& descriptions,
                   const Survey& survey) {
  std::vector<Json> trees;
  std::vector<Json> replicas;
  Policies policies;
  std::map<std::string, Json> models;
  Paths staged;
  for (const std::string& text : descriptions) {
    const Json description = Json::parse(text);
    trees.push_back(description.at("tree"));
    replicas.push_back(description.at("replicas"));
    for (const auto& [path, name] : description.at("policies").object()) {
      policies.emplace(path, policy_named(name.text()));
    }
    for (const auto& [path, digest] : description.at("models").object()) {
      if (models.emplace(path, digest).first->second != digest) {
        staged.insert(path);
      }
    }
  }
  require_alike_replicas(replicas);
  return merge(std::move(trees), policies, survey.generators, staged);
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

}  // namespace

Save::Save(const std::function<State()>& make_state,
           const std::optional<std::filesystem::path>& directory,
           const Communicator& comm) {
  comm.together([&] {
    await_background_save(/*reports=*/true);
    directory_ = directory ? absolute_path(*directory) : "";
    root_ = dict_part(make_state());
    survey_ = survey_of(*root_);
    std::ranges::for_each(survey_.before_save,
                          [](const auto& check) { check(); });
  });
  std::erase_if(survey_.divided,
                [&](const auto& each) { return !each.second(comm.group()); });
  std::string paths;
  for (const auto& each : survey_.divided) {
    paths += each.first + '\n';
  }
  if (comm.any(comm.broadcast(paths) != paths)) {
    survey_.divided.clear();
  }
}

void Save::open(const Communicator& comm) {
  comm.together([&] {
    if (comm.leads()) {
      draft_.emplace(directory_, comm.deadline(), comm.takes_turns);
    }
  });
  id_ = comm.broadcast(draft_ ? draft_->id() : "");
  comm.together([&] { check_shared(directory_, id_); });
}

void Save::capture(const Communicator& comm, std::vector<at::Tensor>* buffers) {
  comm.together([&] {
    Saving saving{writer_.emplace(directory_, id_, file_of_rank(comm.rank())),
                  survey_};
    tree_ = root_->save("", saving);
    if (comm.size() > 1) {
      replicated_ = replicated_weights(survey_, *writer_);
    }
    if (buffers != nullptr) {
      writer_->copy_tensors(*buffers);
      survey_ = {.policies = std::move(survey_.policies),
                 .generators = std::move(survey_.generators),
                 .models = std::move(survey_.models)};
      root_ = nullptr;
    }
  });
}

Json Save::describe_rank(const Communicator& comm) {
  comm.size() == 1 && !directory_.empty() ? writer_->write_all(tree_)
                                          : writer_->add_checksums(tree_);
  Policies policies = survey_.policies;
  policies.insert(writer_->policies().begin(), writer_->policies().end());
  Json::Object named;
  for (const auto& [path, policy] : policies) {
    named.emplace_back(path, name_of(policy));
  }
  return Json::Object{
      {"tree", std::move(tree_)},
      {"policies", std::move(named)},
      {"models", Json::Object(survey_.models.begin(), survey_.models.end())},
      {"replicas", describe_replicas(replicated_, *writer_)}};
}

Merged Save::merge_on_leader(const Communicator& comm) {
  std::string description;
  comm.together([&] { description = describe_rank(comm).dump(); });
  const auto descriptions = comm.gather(std::move(description));
  Merged merged;
  comm.together([&] { merged = merge_ranks(descriptions, survey_); });
  return merged;
}

Save::Held Save::finish_in_memory(const Communicator& comm) {
  const Merged merged = merge_on_leader(comm);
  return {Json::parse(comm.broadcast(merged.tree.dump())), writer_->pool(),
          std::move(survey_)};
}

void Save::finish(const Communicator& comm) try {
  Merged merged = merge_on_leader(comm);
  const Json keys = Json::parse(comm.broadcast(Json(merged.keys).dump()));
  comm.together([&] { writer_->write(keys.array().at(comm.rank()).array()); });
  const auto reports = comm.gather(Json(writer_->files()).dump());
  comm.together([&] {
    if (draft_) {
      Json::Object files = files_of(merged.tree, reports);
      draft_->commit(
          {id_, comm.size(), std::move(files), std::move(merged.tree)});
      draft_.reset();
    }
  });
} catch (const CheckpointError&) {
  comm.together([&] { draft_.reset(); });  // before any rank looks again
  throw;
}

void save(const std::function<State()>& make_state,
          const std::filesystem::path& directory, const Communicator& comm) {
  naming("cannot save to ", directory, [&] {
    Save stages(make_state, directory, comm);
    stages.open(comm);
    stages.capture(comm);
    stages.finish(comm);
  });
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
