#include "costep/checkpoint/format/resolve.h"

#include <algorithm>

#include "costep/checkpoint/format/plain.h"

namespace costep::checkpoint::detail {
namespace {

using Nodes = std::vector<const Json*>;

Json mean_of_tensors(const Nodes& nodes, const std::string& path) {
  const Record first = Record::parse(payload_of(*nodes[0]));
  if (!first.dtype->is_inexact()) {
    return *nodes[0];
  }
  Json::Array tensors;
  for (const Json* node : nodes) {
    const Record record = Record::parse(payload_of(*node));
    if (record.dtype != first.dtype || record.shape != first.shape) {
      fail("'", path,
           "' has no mean, since its shape or dtype differs by rank");
    }
    tensors.push_back(*node);
  }
  return tagged(kMeanTag, std::move(tensors));
}

/// Empty unless the first node is a number, and any is a floating-point one.
/// A sum that starts as the integer 0 is still that on a rank that adds
/// nothing.
std::optional<double> mean_of_numbers(const Nodes& nodes) {
  long double sum = 0;
  std::size_t count = 0;
  bool has_real = false;
  for (const Json* node : nodes) {
    if (const std::optional<double> real = decode_real(*node)) {
      sum += *real;
      has_real = true;
    } else if (const auto* whole = node->get_if<std::int64_t>()) {
      sum += *whole;
    } else if (count == 0) {
      break;
    } else {
      continue;
    }
    ++count;
  }
  return has_real ? std::optional(static_cast<double>(sum / count))
                  : std::nullopt;
}

Json mean_of(Nodes nodes, const std::string& path);

Json mean_of_pairs(const Nodes& nodes, const std::string& path) {
  Nodes keys;
  std::map<std::string, Nodes> values;
  for (const Json* node : nodes) {
    for (const auto& [key, value] : pairs_of(*node)) {
      Nodes& found = values[key->dump()];
      if (found.empty()) {
        keys.push_back(key);
      }
      found.push_back(value);
    }
  }
  Json::Array items;
  for (const Json* key : keys) {
    items.push_back(encode_pair(
        *key, mean_of(values[key->dump()], path_in_pair(path, items.size()))));
  }
  return tagged(kPairsTag, std::move(items));
}

/// The first node, with each floating-point part averaged over the nodes that
/// have it. A dict gains the keys of the others.
Json mean_of(Nodes nodes, const std::string& path) {
  const Json& first = *nodes[0];
  const std::string_view tag = tag_of(first);
  const auto keep_kind = [&]<class T>(const T* kind) {
    if (kind != nullptr) {
      std::erase_if(nodes, [&](const Json* node) {
        return !node->get_if<T>() || tag_of(*node) != tag;
      });
    }
    return kind != nullptr;
  };
  if (const std::optional<double> mean = mean_of_numbers(nodes)) {
    return encode_real(*mean);
  }
  if (keep_kind(first.get_if<Json::Array>())) {
    Json::Array items;
    for (std::size_t i = 0; i < first.array().size(); ++i) {
      Nodes children;
      for (const Json* node : nodes) {
        if (i < node->array().size()) {
          children.push_back(&node->array()[i]);
        }
      }
      items.push_back(mean_of(children, join(path, std::to_string(i))));
    }
    return items;
  }
  if (tag == kSetTag || !keep_kind(first.get_if<Json::Object>())) {
    return first;
  }
  if (tag == kTensorTag) {
    return mean_of_tensors(nodes, path);
  }
  if (tag == kPairsTag) {
    return mean_of_pairs(nodes, path);
  }
  Json::Object members;
  std::map<std::string_view, Nodes> children;
  for (const Json* node : nodes) {
    for (const auto& [key, member] : node->object()) {
      if (children[key].empty()) {
        members.emplace_back(key, Json());
      }
      children[key].push_back(&member);
    }
  }
  for (auto& [key, member] : members) {
    member = mean_of(children[key], tag.empty() ? join(path, key) : path);
  }
  return members;
}

/// What the nodes above have declared.
struct Inherited {
  OnResize policy = OnResize::kRefuse;
  bool is_replica = false;
};

[[noreturn]] void refuse_resize(const std::string& path,
                                const Audience& audience) {
  fail("'", path, "' differs by rank, and the number of ranks has gone from ",
       audience.saved_ranks, " to ", audience.ranks,
       "; say what becomes of it by wrapping its entry in PerRank (in C++, "
       "per_rank), with a policy other than \"refuse\"");
}

Json choose(const Json& ranks, const std::string& path,
            const Audience& audience, Inherited scope) {
  const Json::Array& values = ranks.at("values").array();
  const OnResize saved = policy_named(ranks.at("on_resize").text());
  Nodes present;
  for (const Json& value : values) {
    if (tag_of(value) != kAbsentTag) {
      present.push_back(&value);
    }
  }
  if (std::ssize(values) != audience.saved_ranks || present.empty()) {
    fail("'", path, "' does not have a value for each rank");
  }
  const bool must_merge = scope.is_replica && saved == OnResize::kMean;
  if (audience.ranks == audience.saved_ranks && !must_merge &&
      !audience.is_outsider) {
    if (tag_of(values[audience.rank]) != kAbsentTag) {
      return values[audience.rank];
    }
    // What other stages of a pipeline hold is merged, as for a new rank.
    if (saved != OnResize::kMean && saved != OnResize::kFirst) {
      fail("only other ranks saved '", path, "'");
    }
  }
  const OnResize policy =
      saved == OnResize::kRefuse || audience.policies.contains(path)
          ? scope.policy
          : saved;
  if (policy == OnResize::kFirst) {
    return *present[0];
  }
  if (policy == OnResize::kMean) {
    return mean_of(present, path);
  }
  if (audience.is_outsider) {
    if (std::ranges::any_of(
            present, [&](const Json* node) { return *node != *present[0]; })) {
      fail("'", path, "' differs between the ", audience.saved_ranks,
           " ranks that saved it; read it as one rank, or leave its entry out");
    }
    return *present[0];
  }
  if (policy == OnResize::kRefuse) {
    refuse_resize(path, audience);
  }
  return tagged(kKeepTag);
}

Json resolve_below(const Json& node, const std::string& path,
                   const Audience& audience, Inherited scope) {
  if (const auto declared = audience.policies.find(path);
      declared != audience.policies.end()) {
    scope.policy = declared->second;
    if (audience.ranks != audience.saved_ranks) {
      if (scope.policy == OnResize::kKeep) {
        return tagged(kKeepTag);
      }
      if (scope.policy == OnResize::kRefuse) {
        refuse_resize(path, audience);
      }
    }
  }
  scope.is_replica |= audience.replicas.contains(path);
  const std::string_view tag = tag_of(node);
  if (tag == kRanksTag) {
    return choose(payload_of(node), path, audience, scope);
  }
  if (audience.saved_ranks == 1 && audience.ranks > 1 &&
      scope.policy == OnResize::kRefuse && audience.generators.contains(path)) {
    fail("'", path, "' is a generator that one rank saved, so all ",
         audience.ranks,
         " ranks would draw the same numbers; wrap its entry in PerRank (in "
         "C++, per_rank), with \"keep\" if each rank seeds its own, or "
         "\"first\" if they are meant to be alike");
  }
  if (const auto* items = node.get_if<Json::Array>()) {
    Json::Array resolved;
    for (const Json& item : *items) {
      resolved.push_back(resolve_below(
          item, join(path, std::to_string(resolved.size())), audience, scope));
    }
    return resolved;
  }
  if (tag == kTensorTag || !node.get_if<Json::Object>()) {
    return node;
  }
  Json::Object resolved;
  for (const auto& [key, member] : node.object()) {
    resolved.emplace_back(
        key, resolve_below(member, tag.empty() ? join(path, key) : path,
                           audience, scope));
  }
  return resolved;
}

}  // namespace

Json resolve(const Json& node, const std::string& path,
             const Audience& audience) {
  return resolve_below(node, path, audience, {});
}

}  // namespace costep::checkpoint::detail
