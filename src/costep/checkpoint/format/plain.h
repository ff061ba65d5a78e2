#pragma once

// The nodes of plain data that JSON has no kind for.

#include <optional>

#include "costep/checkpoint/format/tree.h"

namespace costep::checkpoint::detail {

inline constexpr std::string_view kFloatTag = "float";
inline constexpr std::string_view kBytesTag = "bytes";
inline constexpr std::string_view kTupleTag = "tuple";
inline constexpr std::string_view kSetTag = "set";
inline constexpr std::string_view kPairsTag = "dict";

/// A floating-point number, finite or not.
Json encode_real(double number);

/// Empty unless encode_real() could have made `node`.
std::optional<double> decode_real(const Json& node);

/// Gives a set's items an order that does not depend on the process.
void sort_set(Json::Array& items);

/// An item of a dict whose keys are not all strings.
struct KeyedNode {
  const Json* key;
  const Json* value;
};

std::vector<KeyedNode> pairs_of(const Json& dict);
Json encode_pair(Json key, Json value);

/// The path of the value in pair `index` of the dict at `path`.
std::string path_in_pair(std::string_view path, std::size_t index);

/// Refuses a saved tree in which a known tag holds the wrong kind of node, or
/// that has a tag which exists only in memory.
void check_tags(const Json& node);

}  // namespace costep::checkpoint::detail
