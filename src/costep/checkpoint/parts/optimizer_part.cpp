#include "costep/checkpoint/parts/optimizer_part.h"

#include "costep/checkpoint/guards.h"

namespace costep::checkpoint::detail {
namespace {

/// A tied parameter has several names, and one outside the models none.
std::span<const std::string> names_of(const at::Tensor& param,
                                      const Survey& survey) {
  const auto found = survey.paths.find(param.unsafeGetTensorImpl());
  return found == survey.paths.end() ? std::span<const std::string>()
                                     : found->second;
}

Json describe(const at::Tensor& param, const Survey& survey) {
  const auto names = names_of(param, survey);
  return Json::Object{
      {"name", names.empty() ? Json() : names.front()},
      {"shape", param.defined() ? param.sizes().vec() : Json()}};
}

/// For each parameter of a group, its position among the `saved` ones. Those
/// whose names are not found take, in order, the positions that are left. The
/// names of any that remain are added to `lacking`.
std::vector<std::size_t> match(const std::vector<at::Tensor>& params,
                               const Json::Array& saved, const Survey& survey,
                               std::vector<std::string>& lacking) {
  std::map<std::string_view, std::size_t> unclaimed;
  std::set<std::size_t> left;
  for (std::size_t i = 0; i < saved.size(); ++i) {
    left.insert(i);
    if (const auto* name = saved[i].at("name").get_if<std::string>()) {
      unclaimed.emplace(*name, i);
    }
  }
  std::map<std::size_t, std::size_t> by_name;
  for (std::size_t i = 0; i < params.size(); ++i) {
    for (const std::string& name : names_of(params[i], survey)) {
      if (const auto node = unclaimed.extract(name)) {
        by_name[i] = node.mapped();
        left.erase(node.mapped());
        break;
      }
    }
  }
  const auto take_next = [&](std::span<const std::string> names) {
    const std::size_t position = left.extract(left.begin()).value();
    if (!names.empty() && !saved[position].at("name").is_null()) {
      fail("'", names.front(), "' is not in the same group in the checkpoint");
    }
    return position;
  };
  std::vector<std::size_t> positions;
  for (const at::Tensor& param : params) {
    const auto found = by_name.find(positions.size());
    const std::size_t position = found != by_name.end()
                                     ? found->second
                                     : take_next(names_of(param, survey));
    const Json& shape = saved[position].at("shape");
    if (param.defined() && !shape.is_null() &&
        param.sizes() != shape.counts()) {
      fail("parameter ", positions.size(), " of a group has shape ",
           param.sizes(), " here, but ", at::IntArrayRef(shape.counts()),
           " in the checkpoint");
    }
    positions.push_back(position);
  }
  for (const std::size_t position : left) {
    lacking.push_back(saved[position].at("name").text());
  }
  return positions;
}

}  // namespace

void OptimizerPart::survey(const std::string& path,
                           std::optional<OnResize> policy, Survey& found) {
  if (!policy) {
    found.undeclared.insert(path);
  }
  if (const auto own = core()) {
    found.divided[path] = [own](const Group& group) {
      const std::scoped_lock lock(own->mutex);
      return own->placement && own->placement->is_divided_among(group);
    };
  }
  const Outline present = outline();
  std::vector<at::Tensor> params;
  for (const Outline::Group& group : present.groups) {
    for (const at::Tensor& param : group.params) {
      found.trained.emplace_back(param.unsafeGetTensorImpl(), policy);
      params.push_back(param);
    }
  }
  found.before_save.emplace_back([params, are_new = present.has_new_gradients] {
    refuse_waiting_gradients(params, are_new);
  });
}

Json OptimizerPart::save(const std::string& path, Saving& saving) {
  const auto own = core();
  Json::Array states = own ? save_core(*own, join(path, "state"), saving.writer,
                                       saving.survey.divided.contains(path))
                           : save_states(join(path, "state"), saving.writer);
  const Outline present = outline();
  Json::Array groups;
  for (const Outline::Group& group : present.groups) {
    Json::Array params;
    for (const at::Tensor& param : group.params) {
      params.push_back(describe(param, saving.survey));
    }
    Json options = saving.writer.encode(
        group.options, c10::str(path, ".groups.", groups.size(), ".options"));
    groups.emplace_back(Json::Object{{"rule", group.rule},
                                     {"options", std::move(options)},
                                     {"params", std::move(params)}});
  }
  Json::Object node;
  node.emplace_back("groups", std::move(groups));
  node.emplace_back("state", std::move(states));
  node.emplace_back("extra",
                    saving.writer.encode(present.extra, join(path, "extra")));
  return tagged(kOptimizerTag, std::move(node));
}

void OptimizerPart::load(const Json& node, Loading& loading) {
  if (tag_of(node) != kOptimizerTag) {
    fail("it is an optimizer here, but not in the checkpoint");
  }
  const Json::Array& groups = payload_of(node).at("groups").array();
  const Json::Array& states = payload_of(node).at("state").array();
  const Outline present = outline();
  if (groups.size() != present.groups.size()) {
    fail("it has ", present.groups.size(), " parameter groups here, but ",
         groups.size(), " in the checkpoint");
  }
  SavedOptimizer saved;
  std::size_t first = 0;
  for (std::size_t g = 0; g < groups.size(); ++g) {
    const Outline::Group& group = present.groups[g];
    const std::string& rule = groups[g].at("rule").text();
    const Json::Array& params = groups[g].at("params").array();
    // The other stages of a pipeline may have the rest.
    const bool is_stage =
        loading.has_peers && params.size() > group.params.size() &&
        std::ranges::none_of(
            params,
            [](const Json& param) { return param.at("name").is_null(); }) &&
        std::ranges::none_of(group.params, [&](const at::Tensor& param) {
          return names_of(param, loading.survey).empty();
        });
    if (rule != group.rule ||
        (params.size() != group.params.size() && !is_stage)) {
      fail("group ", g, " is ", group.rule, " over ", group.params.size(),
           " parameters here, but ", rule, " over ", params.size(),
           " in the checkpoint");
    }
    if (first + params.size() > states.size()) {
      fail("the checkpoint lacks the state of some parameters");
    }
    for (const std::size_t i : match(group.params, params, loading.survey,
                                     loading.lacking[loading.path])) {
      saved.states.push_back(states[first + i]);
    }
    first += params.size();
    saved.params.insert(saved.params.end(), group.params.begin(),
                        group.params.end());
    saved.options.push_back(loading.reader.decode(groups[g].at("options")));
  }
  saved.extra = loading.reader.decode(payload_of(node).at("extra"));
  loading.stage(prepare(saved, loading.reader));
}

}  // namespace costep::checkpoint::detail
