// The merge walks all ranks' trees together. The nodes at one path are a
// *column*. A column whose nodes have the same structure becomes one node, and
// the walk goes on below it. Tensors are equal if their checksums are, and
// shards are joined into a tensor. Any other column becomes a node tagged
// "ranks", which has each rank's value and the policy for a resize.
//
// Then each piece of the result that is in no file yet becomes a *job*, for one
// of the ranks that hold it to write.

#include "costep/checkpoint/format/merge.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "costep/checkpoint/format/assemble.h"
#include "costep/checkpoint/format/plain.h"

namespace costep::checkpoint::detail {
namespace {

/// The nodes at one path, by rank; null where a rank has none.
using Column = std::vector<const Json*>;

bool on_all_ranks(const Column& column, const auto& holds) {
  return std::ranges::all_of(
      column, [&](const Json* node) { return !node || holds(*node); });
}

Column children_of(const Column& column, const auto& child) {
  Column children;
  for (const Json* node : column) {
    children.push_back(node ? child(*node) : nullptr);
  }
  return children;
}

/// A tensor's record, without where it is stored.
Json contents_of(const Json& node) {
  Record record = Record::parse(payload_of(node));
  for (Piece& piece : record.pieces) {
    piece.file = piece.key = "";
  }
  return record.to_json();
}

bool has_same_keys(const Json& a, const Json& b) {
  const auto* members = a.get_if<Json::Object>();
  std::size_t position = 0;
  return members && b.get_if<Json::Object>() &&
         members->size() == b.object().size() &&
         std::ranges::all_of(*members, [&](const auto& member) {
           return b.find(member.first, position++) != nullptr;
         });
}

Json join_shards(const Column& column, const Json& first,
                 const std::string& path) {
  Record whole = Record::parse(payload_of(first));
  std::map<std::int64_t, Piece> pieces;
  const bool fit = on_all_ranks(column, [&](const Json& node) {
    if (tag_of(node) != kShardTag) {
      return false;
    }
    const Record shard = Record::parse(payload_of(node));
    return std::tie(shard.dtype, shard.shape, shard.order) ==
               std::tie(whole.dtype, whole.shape, whole.order) &&
           std::ranges::all_of(shard.pieces, [&](const Piece& piece) {
             return pieces.emplace(piece.begin, piece).first->second.checksum ==
                    piece.checksum;
           });
  });
  whole.pieces.clear();
  for (auto& [begin, piece] : pieces) {
    whole.pieces.push_back(std::move(piece));
  }
  if (!fit || !whole.is_whole()) {
    fail("the ranks' shards of '", path,
         "' do not make one tensor; save with the group that shares the "
         "optimizer, and give different optimizers different names");
  }
  return tagged(kTensorTag, whole.to_json());
}

/// Whether `node` holds a rank's share of something that the ranks divide.
bool is_divided(const Json& node) {
  if (const std::string_view tag = tag_of(node);
      tag == kShardTag || tag == kAbsentTag) {
    return true;
  }
  if (const auto* items = node.get_if<Json::Array>()) {
    return std::ranges::any_of(*items, is_divided);
  }
  const auto* members = node.get_if<Json::Object>();
  return members && std::ranges::any_of(*members, is_divided,
                                        &Json::Object::value_type::second);
}

/// What has been declared for a node: by itself or above it, and below it.
struct Declared {
  std::optional<OnResize> policy;
  const Policies* all;
  const Paths* generators;
  const std::map<std::string, Json>* assembled;
};

Json merge_column(Column column, const std::string& path, Declared declared);

/// Merges dicts of pairs by key. Empty unless they have the same keys.
std::optional<Json> merge_pairs(const Column& column, const Json& first,
                                const std::string& path, Declared declared) {
  const std::vector<KeyedNode> pairs = pairs_of(first);
  std::map<std::string, Column> values;
  for (const KeyedNode& pair : pairs) {
    values[pair.key->dump()].resize(column.size());
  }
  for (std::size_t rank = 0; rank < column.size(); ++rank) {
    const Json* node = column[rank];
    if (node == nullptr) {
      continue;
    }
    if (tag_of(*node) != kPairsTag ||
        payload_of(*node).array().size() != pairs.size()) {
      return std::nullopt;
    }
    for (const auto& [key, value] : pairs_of(*node)) {
      const auto found = values.find(key->dump());
      if (found == values.end() || std::exchange(found->second[rank], value)) {
        return std::nullopt;
      }
    }
  }
  Json::Array items;
  for (const KeyedNode& pair : pairs) {
    items.push_back(encode_pair(
        *pair.key, merge_column(values[pair.key->dump()],
                                path_in_pair(path, items.size()), declared)));
  }
  return tagged(kPairsTag, std::move(items));
}

/// One node for all ranks, unless they differ at its own level.
std::optional<Json> merge_alike(const Column& column, const Json& first,
                                const std::string& path, Declared declared) {
  const std::string_view tag = tag_of(first);
  const auto below = [&](const std::string& key, const auto& child) {
    return merge_column(children_of(column, child),
                        tag.empty() ? join(path, key) : path, declared);
  };
  if (tag == kShardTag) {
    return join_shards(column, first, path);
  }
  if (tag == kTensorTag) {
    const Json contents = contents_of(first);
    const bool is_same = on_all_ranks(column, [&](const Json& node) {
      return &node == &first ||
             (tag_of(node) == tag && contents_of(node) == contents);
    });
    return is_same ? std::optional(first) : std::nullopt;
  }
  if (tag == kPairsTag) {
    if (auto merged = merge_pairs(column, first, path, declared)) {
      return merged;
    }
  } else if (tag != kSetTag && on_all_ranks(column, [&](const Json& node) {
               return has_same_keys(first, node);
             })) {
    Json::Object members;
    for (const auto& member : first.object()) {
      const std::string& key = member.first;
      members.emplace_back(key, below(key, [&](const Json& node) {
                             return node.find(key, members.size());
                           }));
    }
    // A tag is never parted from its payload.
    if (!tag.empty() && tag_of(members.front().second) == kRanksTag) {
      return std::nullopt;
    }
    return Json(std::move(members));
  } else if (on_all_ranks(column, [&](const Json& node) {
               return first.get_if<Json::Array>() &&
                      node.get_if<Json::Array>() &&
                      node.array().size() == first.array().size();
             })) {
    Json::Array items;
    for (std::size_t i = 0; i < first.array().size(); ++i) {
      items.push_back(below(std::to_string(i), [&](const Json& node) {
        return &node.array()[i];
      }));
    }
    return Json(std::move(items));
  }
  const bool is_same =
      on_all_ranks(column, [&](const Json& node) { return node == first; });
  return is_same ? std::optional(first) : std::nullopt;
}

Json merge_column(Column column, const std::string& path, Declared declared) {
  if (const auto own = declared.all->find(path); own != declared.all->end()) {
    declared.policy = own->second;
  }
  for (const Json*& node : column) {
    if (node && tag_of(*node) == kAbsentTag) {
      node = nullptr;
      // Other ranks hold this node for this one, so it is no per-rank value.
      if (declared.policy == OnResize::kRefuse) {
        declared.policy.reset();
      }
    } else if (node && tag_of(*node) == kShardTag) {
      if (const Json* whole = payload_of(*node).find(kWholeKey)) {
        node = &declared.assembled->at(whole->text());
      }
    }
  }
  const auto holder =
      std::ranges::find_if(column, [](const Json* node) { return node; });
  if (holder == column.end()) {
    fail("none of the ranks that save holds '", path,
         "'; save with the group that shares the optimizer");
  }
  // Even equal values stay apart, lest a larger job give one to every rank.
  // A lone generator does too, so that the load finds its policy.
  const bool stay_apart = declared.policy == OnResize::kKeep ||
                          (declared.policy && column.size() == 1 &&
                           declared.generators->contains(path)) ||
                          (declared.policy == OnResize::kRefuse &&
                           on_all_ranks(column, [](const Json& node) {
                             return !is_divided(node);
                           }));
  if (!stay_apart) {
    if (auto merged = merge_alike(column, **holder, path, declared)) {
      return std::move(*merged);
    }
  }
  const Policies none;
  Json::Array values;
  for (const Json* node : column) {
    // Alone, a rank's node can fail only for holding shards.
    values.push_back(
        node ? merge_column({node}, path,
                            {std::nullopt, &none, declared.generators,
                             declared.assembled})
             : tagged(kAbsentTag));
  }
  return tagged(
      kRanksTag,
      Json::Object{
          {"on_resize", name_of(declared.policy.value_or(OnResize::kRefuse))},
          {"values", std::move(values)}});
}

/// The ranks may have different entries, as the stages of a pipeline do.
Json merge_entries(const std::vector<Json>& trees, Declared declared) {
  Json::Object entries;
  std::set<std::string_view> seen;
  for (const Json& tree : trees) {
    for (const auto& entry : tree.object()) {
      const std::string& name = entry.first;
      if (seen.insert(name).second) {
        Column column;
        for (const Json& each : trees) {
          column.push_back(each.find(name, entries.size()));
        }
        entries.emplace_back(name, merge_column(column, name, declared));
      }
    }
  }
  return entries;
}

}  // namespace

std::string file_of_rank(std::size_t rank) {
  return "rank" + std::to_string(rank);
}

Merged merge(std::vector<Json> trees, const Policies& policies,
             const Paths& generators, const Paths& staged) {
  struct Job {
    std::set<std::size_t> holders;
    std::int64_t bytes = -1;  // until the merged tree asks for it
    std::string key;
    std::size_t writer = 0;
  };
  std::map<std::tuple<std::string, std::string, const Dtype*>, Job> jobs;
  const auto for_each_job = [&](Json& tree, const auto& visit) {
    for_each_piece(tree, [&](const Record& record, Piece& piece) {
      if (piece.file.empty()) {
        visit(jobs[{piece.key, piece.checksum, record.dtype}], record, piece);
      }
    });
  };
  for (std::size_t rank = 0; rank < trees.size(); ++rank) {
    for_each_job(trees[rank], [&](Job& job, const Record&, const Piece&) {
      job.holders.insert(rank);
    });
  }

  const auto assembled = assemble_tensors(trees);
  const Declared declared{std::nullopt, &policies, &generators, &assembled};
  Merged merged{.keys = Json::Array(trees.size(), Json::Array{})};
  if (!staged.empty()) {
    merged.tree = merge_entries(align_stages(trees, staged), declared);
  }
  if (staged.empty() || has_clash(merged.tree)) {
    merged.tree = merge_entries(trees, declared);
  }
  std::vector<Job*> queue;
  for_each_job(merged.tree, [&](Job& job, const Record& record, Piece& piece) {
    if (std::exchange(job.bytes, record.bytes(piece)) < 0) {
      job.key = piece.key;
      queue.push_back(&job);
    }
  });
  // Those with the least choice first, then the largest, each to the holder
  // that has the least to write.
  std::ranges::sort(queue, {}, [](const Job* job) {
    return std::tuple(job->holders.size(), -job->bytes,
                      std::string_view(job->key));
  });
  std::vector<std::int64_t> loads(trees.size());
  for (Job* job : queue) {
    job->writer = *std::ranges::min_element(
        job->holders, {}, [&](std::size_t rank) { return loads[rank]; });
    loads[job->writer] += job->bytes;
    merged.keys[job->writer].get_if<Json::Array>()->emplace_back(job->key);
  }
  for_each_job(merged.tree, [](const Job& job, const Record&, Piece& piece) {
    piece.file = file_of_rank(job.writer);
  });
  return merged;
}

}  // namespace costep::checkpoint::detail
