#include "costep/checkpoint/format/assemble.h"

#include <algorithm>

namespace costep::checkpoint::detail {
namespace {

/// The nodes at one path, of the ranks that have one.
using Row = std::vector<Json*>;

/// Distinct names, in the order in which they came.
struct Names {
  std::vector<std::string> list;
  std::map<std::string, std::size_t> places;

  /// Returns whether the name is new.
  bool add(const std::string& name) {
    const bool is_new = places.emplace(name, list.size()).second;
    if (is_new) {
      list.push_back(name);
    }
    return is_new;
  }
};

Json::Object& members_in(Json& node) { return *node.get_if<Json::Object>(); }

Json& member_named(Json& node, std::string_view key) {
  return std::ranges::find(members_in(node), key,
                           &Json::Object::value_type::first)
      ->second;
}

void align_model(const Row& row) {
  Names names;
  for (const Json* node : row) {
    for (const auto& member : node->object()) {
      names.add(member.first);
    }
  }
  for (Json* node : row) {
    Json::Object all;
    for (const std::string& name : names.list) {
      all.emplace_back(name, tagged(kAbsentTag));
    }
    for (auto& [name, item] : members_in(*node)) {
      all[names.places.at(name)].second = std::move(item);
    }
    *node = std::move(all);
  }
}

/// `row` has the payloads of optimizers.
void align_optimizer(const Row& row) {
  const std::size_t count = row[0]->at("groups").array().size();
  std::vector<Names> names(count);
  std::vector<Json::Array> params(count);
  for (const Json* node : row) {
    const Json::Array& groups = node->at("groups").array();
    if (groups.size() != count) {
      return;
    }
    for (std::size_t g = 0; g < count; ++g) {
      for (const Json& param : groups[g].at("params").array()) {
        if (param.at("name").is_null()) {
          return;
        }
        if (names[g].add(param.at("name").text())) {
          params[g].push_back(param);
        }
      }
    }
  }
  for (Json* node : row) {
    auto own = node->at("state").array().begin();
    Json::Array states;
    for (std::size_t g = 0; g < count; ++g) {
      Json& group = member_named(*node, "groups").get_if<Json::Array>()->at(g);
      const std::size_t first = states.size();
      states.resize(first + params[g].size(), tagged(kAbsentTag));
      for (const Json& param : group.at("params").array()) {
        states[first + names[g].places.at(param.at("name").text())] = *own++;
      }
      member_named(group, "params") = params[g];
    }
    member_named(*node, "state") = std::move(states);
  }
}

/// Calls `visit` with each row and its path, down to where it returns true.
void for_each_row(const Row& row, const std::string& path, const auto& visit) {
  const auto all = [&](const auto& holds) {
    return std::ranges::all_of(row, [&](Json* node) { return holds(*node); });
  };
  if (visit(row, path)) {
    return;
  }
  std::map<std::string, Row> below;
  if (all([](const Json& node) { return node.get_if<Json::Array>(); })) {
    for (Json* node : row) {
      for (int i = 0; Json& item : *node->get_if<Json::Array>()) {
        below[std::to_string(i++)].push_back(&item);
      }
    }
  } else if (all(is_dict)) {
    for (Json* node : row) {
      for (auto& [key, member] : members_in(*node)) {
        below[key].push_back(&member);
      }
    }
  }
  for (const auto& [key, children] : below) {
    for_each_row(children, join(path, key), visit);
  }
}

Row row_of(std::vector<Json>& trees) {
  Row row(trees.size());
  std::ranges::transform(trees, row.begin(), [](Json& tree) { return &tree; });
  return row;
}

void collect_boxes(const Json& node, std::map<std::string, Record>& records) {
  if (const std::string_view tag = tag_of(node); tag == kShardTag) {
    const Record shard = Record::parse(payload_of(node));
    if (shard.whole.empty()) {
      return;
    }
    const auto [found, is_first] = records.try_emplace(shard.whole, shard);
    Record& record = found->second;
    if (record.dtype != shard.dtype || record.shape != shard.shape) {
      fail("the ranks' parts of ", shard.whole, " differ in dtype or shape");
    }
    if (!is_first) {
      std::ranges::copy(shard.pieces, std::back_inserter(record.pieces));
    }
  } else if (const auto* items = node.get_if<Json::Array>()) {
    for (const Json& item : *items) {
      collect_boxes(item, records);
    }
  } else if (node.get_if<Json::Object>() && tag != kTensorTag) {
    for (const auto& member : node.object()) {
      collect_boxes(member.second, records);
    }
  }
}

}  // namespace

std::map<std::string, Json> assemble_tensors(const std::vector<Json>& trees) {
  std::map<std::string, Record> records;
  for (const Json& tree : trees) {
    collect_boxes(tree, records);
  }
  std::map<std::string, Json> tensors;
  for (auto& [name, record] : records) {
    if (!record.is_whole()) {
      fail("some shards of ", name,
           " are missing; save with a group that has all of those ranks");
    }
    record.whole.clear();
    std::ranges::sort(record.pieces, {}, &Piece::box);
    tensors.emplace(name, tagged(kTensorTag, record.to_json()));
  }
  return tensors;
}

std::vector<Json> align_stages(std::vector<Json> trees, const Paths& models) {
  for_each_row(row_of(trees), "", [&](const Row& row, const auto& path) {
    if (tag_of(*row[0]) == kOptimizerTag) {
      Row payloads;
      for (Json* node : row) {
        if (tag_of(*node) == kOptimizerTag) {
          payloads.push_back(&members_in(*node).front().second);
        }
      }
      align_optimizer(payloads);
      return true;
    }
    const bool is_model =
        models.contains(path) && std::ranges::all_of(row, [](const Json* node) {
          return is_dict(*node);
        });
    if (is_model) {
      align_model(row);
    }
    return is_model;
  });
  return trees;
}

bool has_clash(const Json& merged, int depth) {
  if (tag_of(merged) == kRanksTag) {
    const Json& ranks = payload_of(merged);
    return depth > 1 &&
           policy_named(ranks.at("on_resize").text()) == OnResize::kRefuse &&
           std::ranges::count(ranks.at("values").array(), kAbsentTag, tag_of) >
               0;
  }
  const auto below = [&](const Json& node) {
    return has_clash(node, depth + 1);
  };
  if (const auto* items = merged.get_if<Json::Array>()) {
    return std::ranges::any_of(*items, below);
  }
  const auto* members = merged.get_if<Json::Object>();
  return members && std::ranges::any_of(*members, below,
                                        &Json::Object::value_type::second);
}

}  // namespace costep::checkpoint::detail
