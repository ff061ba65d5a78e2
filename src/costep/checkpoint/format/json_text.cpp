// Json to and from text. No other file includes nlohmann/json.

#include <nlohmann/json.hpp>

#include <algorithm>

#include "costep/checkpoint/format/json.h"

namespace costep::checkpoint::detail {
namespace {

using Document = nlohmann::ordered_json;

/// Builds a Json from the parser's events.
class JsonBuilder final : public Document::json_sax_t {
 public:
  Json result;

  bool null() override { return add({}); }
  bool boolean(bool flag) override { return add(flag); }
  bool string(std::string& text) override { return add(std::move(text)); }
  bool binary(binary_t& /*bytes*/) override { return false; }  // not in text
  bool number_integer(std::int64_t number) override { return add(number); }

  bool number_unsigned(std::uint64_t number) override {
    require(std::in_range<std::int64_t>(number), kTooLarge);
    return add(static_cast<std::int64_t>(number));
  }

  bool number_float(double number, const std::string& text) override {
    require(text.find_first_not_of("-0123456789") != std::string::npos,
            kTooLarge);
    return add(number);
  }

  bool start_array(std::size_t /*size*/) override {
    return open(Json::Array{});
  }
  bool end_array() override { return close(); }

  bool start_object(std::size_t /*size*/) override {
    return open(Json::Object{});
  }

  bool key(std::string& name) override {
    open_.back().get_if<Json::Object>()->emplace_back(std::move(name), Json());
    return true;
  }

  bool end_object() override {
    std::vector<std::string_view> keys;
    for (const auto& member : open_.back().object()) {
      keys.emplace_back(member.first);
    }
    std::ranges::sort(keys);
    require(std::ranges::adjacent_find(keys) == keys.end(),
            "an object has a key twice");
    return close();
  }

  bool parse_error(std::size_t /*byte*/, const std::string& /*token*/,
                   const Document::exception& error) override {
    // Without the library's prefix, and the input, which may be long or binary.
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find(' ') + 1);
    fail(
        "its JSON is malformed: ",
        cause.substr(0, std::min<std::size_t>(cause.find("; last read"), 200)));
  }

  static void require(bool holds, const char* complaint) {
    if (!holds) {
      fail("its JSON is malformed: ", complaint);
    }
  }

 private:
  // It bounds the stack of each function that walks a Json.
  static constexpr std::size_t kMaxDepth = 256;
  static constexpr const char* kTooDeep = "it nests more than 256 deep";
  static constexpr const char* kTooLarge = "an integer exceeds 64 bits";

  bool open(Json empty) {
    require(open_.size() < kMaxDepth, kTooDeep);
    open_.push_back(std::move(empty));
    return true;
  }

  bool close() {
    Json whole = std::move(open_.back());
    open_.pop_back();
    return add(std::move(whole));
  }

  bool add(Json value) {
    require(open_.size() < kMaxDepth, kTooDeep);
    if (open_.empty()) {
      result = std::move(value);
    } else if (auto* items = open_.back().get_if<Json::Array>()) {
      items->push_back(std::move(value));
    } else {
      open_.back().get_if<Json::Object>()->back().second = std::move(value);
    }
    return true;
  }

  std::vector<Json> open_;  // the arrays and objects, outermost first
};

Document document_of(const Json& json) {
  if (const auto* items = json.get_if<Json::Array>()) {
    Document::array_t array(items->size());
    std::ranges::transform(*items, array.begin(), document_of);
    return array;
  }
  if (const auto* members = json.get_if<Json::Object>()) {
    Document::object_t object;
    object.reserve(members->size());
    for (const auto& [key, member] : *members) {
      object.emplace_back(key, document_of(member));  // emplace() would search
    }
    return object;
  }
  if (const auto* flag = json.get_if<bool>()) {
    return *flag;
  }
  if (const auto* whole = json.get_if<std::int64_t>()) {
    return *whole;
  }
  if (const auto* real = json.get_if<double>()) {
    return *real;
  }
  return json.is_null() ? Document() : Document(json.text());
}

}  // namespace

Json Json::parse(std::string_view text) {
  JsonBuilder builder;
  Document::sax_parse(text, &builder);
  // The parser stops at a null byte, as if the text ended there.
  JsonBuilder::require(text.find('\0') == std::string_view::npos,
                       "it has a null byte");
  return std::move(builder.result);
}

std::string Json::dump() const try {
  return document_of(*this).dump();
} catch (const Document::type_error&) {
  fail("a name is not UTF-8");
}

bool is_utf8(std::string_view text) try {
  return !Document(text).dump().empty();
} catch (const Document::type_error&) {
  return false;
}

}  // namespace costep::checkpoint::detail
