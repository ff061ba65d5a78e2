#include "costep/checkpoint/format/tree.h"

#include <algorithm>
#include <array>
#include <numeric>

namespace costep::checkpoint::detail {
namespace {

// In the order of OnResize.
constexpr std::array<std::string_view, 4> kPolicyNames{"refuse", "mean",
                                                       "first", "keep"};

Box parse_box(const Json& json, const Piece& piece,
              const std::vector<std::int64_t>& shape) {
  Box box{json.at("offsets").counts(), json.at("sizes").counts()};
  bool fits =
      box.offsets.size() == shape.size() && box.sizes.size() == shape.size();
  for (std::size_t dim = 0; fits && dim < shape.size(); ++dim) {
    fits =
        box.sizes[dim] > 0 && box.sizes[dim] <= shape[dim] - box.offsets[dim];
  }
  if (!fits || piece.begin != 0 || piece.end != size_of(box.sizes)) {
    fail("a box of '", piece.key, "' lies outside it");
  }
  return box;
}

/// Whether each dimension is cut at fixed places, and each cell is one box.
bool is_grid(const Record& record) {
  std::set<Box> boxes;
  for (const Piece& piece : record.pieces) {
    if (!piece.box || !boxes.insert(*piece.box).second) {
      return false;
    }
  }
  std::size_t cells = 1;
  for (std::size_t dim = 0; dim < record.shape.size(); ++dim) {
    std::set<std::pair<std::int64_t, std::int64_t>> intervals;
    for (const Box& box : boxes) {
      intervals.emplace(box.offsets[dim], box.offsets[dim] + box.sizes[dim]);
    }
    std::int64_t covered = 0;
    for (const auto& [begin, end] : intervals) {
      if (begin != std::exchange(covered, end)) {
        return false;
      }
    }
    cells *= intervals.size();
    if (covered != record.shape[dim] || cells > boxes.size()) {
      return false;
    }
  }
  return record.order.empty();
}

}  // namespace

Json tagged(std::string_view tag, Json payload) {
  Json::Object node;
  node.emplace_back(std::string("$").append(tag), std::move(payload));
  return node;
}

std::string_view tag_of(const Json& node) {
  const auto* members = node.get_if<Json::Object>();
  if (members == nullptr || members->size() != 1) {
    return {};
  }
  const std::string_view key = members->front().first;
  return key.starts_with('$') && !key.starts_with("$$") ? key.substr(1) : "";
}

std::string escape_key(std::string_view key) {
  return std::string(key.starts_with('$') ? "$" : "").append(key);
}

std::string unescape_key(std::string_view key) {
  return std::string(key.substr(key.starts_with("$$") ? 1 : 0));
}

std::string join(std::string_view path, std::string_view key) {
  return std::string(path).append(path.empty() ? "" : ".").append(key);
}

std::string name_of(OnResize policy) {
  return std::string(kPolicyNames.at(static_cast<std::size_t>(policy)));
}

OnResize policy_named(std::string_view name) {
  const auto* found = std::ranges::find(kPolicyNames, name);
  if (found == kPolicyNames.end()) {
    fail("on_resize is '", name, "', which is unknown");
  }
  return static_cast<OnResize>(found - kPolicyNames.begin());
}

Record Record::parse(const Json& json) {
  Record record{&dtype_named(json.at("dtype").text()),
                json.at("shape").counts()};
  const std::int64_t elements =
      size_of(record.shape, record.dtype->bytes) / record.dtype->bytes;
  if (const Json* order = json.find("order")) {
    record.order = order->counts();
    std::vector<std::int64_t> sorted = record.order;
    std::vector<std::int64_t> dims(record.shape.size());
    std::ranges::sort(sorted);
    std::iota(dims.begin(), dims.end(), 0);
    if (sorted != dims) {
      fail("the order of a tensor is not a permutation of its dimensions");
    }
  }
  for (const Json& each : json.at("pieces").array()) {
    Piece& piece = record.pieces.emplace_back(
        Piece{each.at("begin").count(), each.at("end").count(),
              each.at("file").text(), each.at("key").text(),
              each.at("checksum").text()});
    if (piece.begin > piece.end || piece.end > elements) {
      fail("a piece of '", piece.key, "' lies outside it");
    }
    if (const Json* box = each.find(kBoxKey)) {
      piece.box = parse_box(*box, piece, record.shape);
    }
  }
  if (const Json* whole = json.find(kWholeKey)) {
    record.whole = whole->text();
  }
  return record;
}

Json Record::to_json() const {
  Json::Object json{{"dtype", std::string(dtype->name)}, {"shape", shape}};
  if (!order.empty()) {
    json.emplace_back("order", order);
  }
  Json::Array list;
  for (const Piece& piece : pieces) {
    Json::Object item{{"begin", piece.begin},
                      {"end", piece.end},
                      {"file", piece.file},
                      {"key", piece.key},
                      {"checksum", piece.checksum}};
    if (piece.box) {
      item.emplace_back(kBoxKey, Json::Object{{"offsets", piece.box->offsets},
                                              {"sizes", piece.box->sizes}});
    }
    list.emplace_back(std::move(item));
  }
  if (!whole.empty()) {
    json.emplace_back(kWholeKey, whole);
  }
  json.emplace_back("pieces", std::move(list));
  return json;
}

bool Record::is_whole() const {
  if (has_boxes()) {
    return is_grid(*this);
  }
  std::int64_t covered = 0;
  for (const Piece& piece : pieces) {
    if (piece.box || piece.begin != std::exchange(covered, piece.end)) {
      return false;
    }
  }
  return covered == size_of(shape);
}

void for_each_piece(Json& tree,
                    const std::function<void(const Record&, Piece&)>& visit) {
  if (const std::string_view tag = tag_of(tree);
      tag == kTensorTag || tag == kShardTag) {
    Record record = Record::parse(payload_of(tree));
    for (Piece& piece : record.pieces) {
      visit(record, piece);
    }
    tree = tagged(tag, record.to_json());
  } else if (auto* items = tree.get_if<Json::Array>()) {
    for (Json& item : *items) {
      for_each_piece(item, visit);
    }
  } else if (auto* members = tree.get_if<Json::Object>()) {
    for (auto& member : *members) {
      for_each_piece(member.second, visit);
    }
  }
}

}  // namespace costep::checkpoint::detail
