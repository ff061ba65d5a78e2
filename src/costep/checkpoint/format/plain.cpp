#include "costep/checkpoint/format/plain.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "costep/checkpoint/format/checksum.h"

namespace costep::checkpoint::detail {
namespace {

bool is_integer(std::string_view text) {
  text.remove_prefix(text.starts_with('-') ? 1 : 0);
  return !text.empty() &&
         text.find_first_not_of("0123456789") == std::string_view::npos;
}

void check_payload(std::string_view tag, const Json& node) {
  const Json& payload = payload_of(node);
  if (tag == kShardTag || tag == kMeanTag || tag == kKeepTag) {
    fail("the tag '", tag, "' has no place in a manifest");
  } else if (tag == kTupleTag || tag == kSetTag) {
    payload.array();
  } else if (tag == kPairsTag) {
    pairs_of(node);
  } else if (tag == kFloatTag) {
    decode_real(node);
  } else if (tag == kBytesTag) {
    from_hex(payload.text());
  } else if ((tag == "int" && !is_integer(payload.text())) ||
             (tag == "ndarray" && tag_of(payload) != kTensorTag)) {
    fail("the tag '", tag, "' holds another kind of value");
  }
}

}  // namespace

Json encode_real(double number) {
  if (std::isfinite(number)) {
    return number;
  }
  return tagged(kFloatTag, std::isnan(number) ? "nan"
                           : number > 0       ? "inf"
                                              : "-inf");
}

std::optional<double> decode_real(const Json& node) {
  if (const auto* finite = node.get_if<double>()) {
    return *finite;
  }
  if (tag_of(node) != kFloatTag) {
    return std::nullopt;
  }
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const std::string& name = payload_of(node).text();
  if (name != "nan" && name != "inf" && name != "-inf") {
    fail("'", name, "' is not a number");
  }
  return name == "nan"   ? std::numeric_limits<double>::quiet_NaN()
         : name == "inf" ? kInfinity
                         : -kInfinity;
}

void sort_set(Json::Array& items) {
  std::vector<std::pair<std::string, Json>> by_text;
  for (Json& item : items) {
    std::string text = item.dump();
    by_text.emplace_back(std::move(text), std::move(item));
  }
  std::ranges::sort(by_text, {}, &std::pair<std::string, Json>::first);
  for (std::size_t i = 0; i < items.size(); ++i) {
    items[i] = std::move(by_text[i].second);
  }
}

std::vector<KeyedNode> pairs_of(const Json& dict) {
  std::vector<KeyedNode> pairs;
  for (const Json& pair : payload_of(dict).array()) {
    if (tag_of(pair) != kTupleTag || payload_of(pair).array().size() != 2) {
      fail("an item of a dict is not a pair");
    }
    const Json::Array& both = payload_of(pair).array();
    pairs.push_back({&both.front(), &both.back()});
  }
  return pairs;
}

Json encode_pair(Json key, Json value) {
  Json::Array both;
  both.push_back(std::move(key));
  both.push_back(std::move(value));
  return tagged(kTupleTag, std::move(both));
}

std::string path_in_pair(std::string_view path, std::size_t index) {
  return join(path, std::to_string(index) + ".1");
}

void check_tags(const Json& node) {
  if (const std::string_view tag = tag_of(node); !tag.empty()) {
    check_payload(tag, node);
  }
  if (const auto* items = node.get_if<Json::Array>()) {
    std::ranges::for_each(*items, check_tags);
  } else if (const auto* members = node.get_if<Json::Object>()) {
    std::ranges::for_each(*members, check_tags,
                          &Json::Object::value_type::second);
  }
}

}  // namespace costep::checkpoint::detail
