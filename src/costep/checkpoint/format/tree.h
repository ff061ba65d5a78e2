#pragma once

// The state in a manifest is a tree of JSON. An object whose one key is "$TAG"
// is a tagged node, and a dict's own keys have a leading "$" doubled.
// docs/reference/checkpoint-format.md lists the tags.

#include <array>
#include <functional>
#include <optional>
#include <set>

#include "costep/checkpoint/format/safetensors.h"
#include "costep/checkpoint/on_resize.h"

namespace costep::checkpoint::detail {

inline constexpr std::string_view kTensorTag = "tensor";
inline constexpr std::string_view kRanksTag = "ranks";
inline constexpr std::string_view kAbsentTag = "absent";
inline constexpr std::string_view kOptimizerTag = "optimizer";

/// The tags that only say which Python type their payload stands for.
inline constexpr std::array<std::string_view, 5> kValueTags{
    "tuple", "set", "dict", "int", "ndarray"};

// These exist only in memory: before merge(), and after resolve().
inline constexpr std::string_view kShardTag = "shard";
inline constexpr std::string_view kMeanTag = "mean";
inline constexpr std::string_view kKeepTag = "keep";

Json tagged(std::string_view tag, Json payload = {});

/// Empty for a node that has none.
std::string_view tag_of(const Json& node);

/// Whether `node` is an object that has no tag.
inline bool is_dict(const Json& node) {
  return node.get_if<Json::Object>() != nullptr && tag_of(node).empty();
}

/// What a tagged node holds.
inline const Json& payload_of(const Json& node) {
  return node.object().front().second;
}

std::string escape_key(std::string_view key);
std::string unescape_key(std::string_view key);

/// A node's path is the keys and indices that lead to it, joined with dots.
std::string join(std::string_view path, std::string_view key);

using Paths = std::set<std::string, std::less<>>;

/// What the nodes at these paths, and those below them, have declared.
using Policies = std::map<std::string, OnResize, std::less<>>;

std::string name_of(OnResize policy);
OnResize policy_named(std::string_view name);

/// The part of a tensor that starts at `offsets`, and has the shape `sizes`.
struct Box {
  std::vector<std::int64_t> offsets;
  std::vector<std::int64_t> sizes;

  auto operator<=>(const Box&) const = default;
};

/// The key of a piece's box. No other key or string has this text in JSON.
inline constexpr const char* kBoxKey = "$box";

/// The key of Record::whole, which exists only in memory.
inline constexpr const char* kWholeKey = "$whole";

/// The elements from `begin` to `end` of a tensor, or all those of a `box`, and
/// where they are stored.
struct Piece {
  std::int64_t begin = 0;
  std::int64_t end = 0;
  std::string file;  ///< empty until a writer is chosen
  std::string key;
  std::string checksum;
  std::optional<Box> box = std::nullopt;
};

/// The payload of a tensor's or a shard's node.
struct Record {
  const Dtype* dtype = nullptr;
  std::vector<std::int64_t> shape;

  /// The dimensions in the order in which elements are counted, outermost
  /// first. Empty for the usual order.
  std::vector<std::int64_t> order;

  std::vector<Piece> pieces;

  /// Before merge(), names the distributed tensor that a shard's boxes belong
  /// to. The ranks that give one name hold one whole tensor between them.
  std::string whole = {};

  static Record parse(const Json& json);
  Json to_json() const;

  bool has_boxes() const { return !pieces.empty() && pieces[0].box; }

  /// Whether the pieces are the whole tensor: in their order, or as a grid.
  bool is_whole() const;

  /// The bytes of one piece.
  std::int64_t bytes(const Piece& piece) const {
    return (piece.end - piece.begin) * dtype->bytes;
  }
};

/// Lets `visit` change each piece in `tree`.
void for_each_piece(Json& tree,
                    const std::function<void(const Record&, Piece&)>& visit);

}  // namespace costep::checkpoint::detail
