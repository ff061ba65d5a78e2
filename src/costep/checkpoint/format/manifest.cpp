#include "costep/checkpoint/format/manifest.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <set>

#include "costep/checkpoint/format/checksum.h"
#include "costep/checkpoint/format/plain.h"

namespace costep::checkpoint::detail {
namespace {

constexpr const char* kFormatName = "costep-checkpoint";
constexpr std::string_view kContentKey = "\"content\":";
constexpr std::string_view kEnding = "}\n";
constexpr std::size_t kIdDigits = 16;
constexpr std::string_view kNamePrefix = "costep-";
constexpr std::string_view kDataSuffix = ".safetensors";
constexpr std::string_view kDraftSuffix = ".draft";

/// These remove what they name from the front of `text`, if it is there.
bool take_text(std::string_view& text, std::string_view word) {
  const bool found = text.starts_with(word);
  text.remove_prefix(found ? word.size() : 0);
  return found;
}

std::size_t take_run(std::string_view& text, std::string_view set) {
  const std::size_t length = std::min(text.find_first_not_of(set), text.size());
  text.remove_prefix(length);
  return length;
}

bool take_id(std::string_view& text) {
  return take_run(text, "0123456789abcdef") == kIdDigits;
}

bool take_short_name(std::string_view& text) {
  const auto number = [&] { return take_run(text, "0123456789") > 0; };
  return take_text(text, "rank") && number() &&
         (!take_text(text, "-owner") || number());
}

/// The content as it is written, which is what the checksum covers.
std::string_view content_of(std::string_view text) {
  const std::size_t key = text.find(kContentKey);
  if (key == std::string_view::npos) {
    return {};
  }
  text = text.substr(0, text.rfind('}'));
  return text.substr(std::min(key + kContentKey.size(), text.size()));
}

/// The text of Json::dump() in the format's other spelling, which has "\u000a"
/// for "\n", and the shortest form of each float, such as 1e+05.
std::string respelled(std::string_view text) {
  constexpr std::string_view kEscapes = "btn_fr";  // of the bytes from 8 on
  std::string out;
  for (bool in_string = false; !text.empty();) {
    std::string_view rest = text;
    if (take_text(rest, "\\")) {
      const std::size_t index = kEscapes.find(rest.front());
      rest.remove_prefix(1);
      out += index == std::string_view::npos
                 ? std::string(text.substr(0, 2))
                 : "\\u00" + to_hex(std::string(1, 8 + index));
    } else if (!in_string && take_run(rest, "0123456789") > 0 &&
               take_run(rest, "0123456789.e+-") > 0) {
      double number = 0;
      const std::string_view given = text.substr(0, text.size() - rest.size());
      std::from_chars(given.data(), given.data() + given.size(), number);
      std::array<char, 32> buffer{};
      std::to_chars(buffer.data(), &buffer.back(), number);
      const std::string_view digits = buffer.data();
      out += digits;
      out += digits.find_first_of(".e") == std::string_view::npos ? ".0" : "";
    } else {
      in_string ^= text.front() == '"';
      out += text.front();
      rest = text.substr(1);
    }
    text = rest;
  }
  return out;
}

void check_names(Manifest& manifest) {
  std::string_view id = manifest.id;
  if (!take_id(id) || !id.empty() || manifest.ranks < 1) {
    fail("its id or its number of ranks is invalid");
  }
  std::set<std::string_view> files;
  for (const auto& [file, facts] : manifest.files.object()) {
    if (std::string_view rest = file; !take_short_name(rest) || !rest.empty()) {
      fail("'", file, "' is not the name of a checkpoint's file");
    }
    files.insert(file);
  }
  for_each_piece(manifest.state, [&](const Record&, const Piece& piece) {
    if (!files.contains(piece.file)) {
      fail("'", piece.key, "' is in a file that is not listed");
    }
  });
}

}  // namespace

Manifest Manifest::parse(std::string_view text) {
  const Json json = Json::parse(text);
  if (json.at("format") != Json(kFormatName)) {
    fail("it is not the manifest of a costep checkpoint");
  }
  const std::int64_t version = json.at("version").count();
  if (version > kFormatVersion) {
    throw NewerFormat("its format has version " + std::to_string(version) +
                      ", but this costep reads only up to " +
                      std::to_string(kFormatVersion) + "; upgrade costep");
  }
  const Json& content = json.at("content");
  const auto is_sum_of = [&](std::string_view bytes) {
    return json.at("checksum") == Json(Checksum().add(bytes).hex());
  };
  // Writing the content again undoes what a formatter has done to it.
  if (version < 1 ||
      !((json.object().back().first == "content" &&
         is_sum_of(content_of(text))) ||
        is_sum_of(content.dump()) || is_sum_of(respelled(content.dump())))) {
    fail(
        "its checksum is wrong; restore the original, since even a JSON tool "
        "that only sorts keys, or writes 1.0 as 1, changes what it means");
  }
  Manifest manifest{content.at("id").text(), content.at("ranks").count(),
                    content.at("files"), content.at("state").object()};
  check_tags(manifest.state);
  check_names(manifest);
  return manifest;
}

std::string Manifest::dump() const {
  const std::string content =
      Json(
          Json::Object{
              {"id", id}, {"ranks", ranks}, {"files", files}, {"state", state}})
          .dump();
  // Boxes are all that version 2 adds, and older releases read version 1.
  const bool has_boxes =
      content.find(Json(kBoxKey).dump() + ':') != std::string::npos;
  std::string text =
      Json(Json::Object{{"format", kFormatName},
                        {"version", std::int64_t{has_boxes ? 2 : 1}},
                        {"checksum", Checksum().add(content).hex()}})
          .dump();
  text.back() = ',';
  return text.append(kContentKey).append(content).append(kEnding);
}

void check_size(
    std::int64_t bytes,
    const std::function<std::string(std::int64_t, std::int64_t)>& read) {
  constexpr std::int64_t kMebibyte = 1 << 20;
  constexpr std::int64_t kLimit = 32;
  if (bytes <= kLimit * kMebibyte) {
    return;
  }
  const std::string start = read(0, 128);
  if (const std::size_t key = start.find(kContentKey);
      key != std::string::npos) {
    Checksum sum;
    const std::int64_t end = bytes - std::ssize(kEnding);
    for (std::int64_t at = key + kContentKey.size(); at < end;
         at += kMebibyte) {
      sum.add(read(at, std::min(kMebibyte, end - at)));
    }
    if (start.find(sum.hex()) < key) {
      return;
    }
  }
  fail("it has ", bytes, " bytes, and the limit is ", kLimit,
       " MiB for a manifest that is not exactly as costep wrote it");
}

std::string data_file_name(std::string_view id, std::string_view file) {
  return std::string(kNamePrefix)
      .append(id)
      .append("-")
      .append(file)
      .append(kDataSuffix);
}

std::string draft_name(std::string_view id) {
  return std::string(kNamePrefix).append(id).append(kDraftSuffix);
}

bool is_generated_name(std::string_view name) {
  return take_text(name, kNamePrefix) && take_id(name) &&
         (name == kDraftSuffix ||
          (take_text(name, "-") && take_short_name(name) &&
           name == kDataSuffix));
}

std::string_view id_in(std::string_view name) {
  return name.substr(kNamePrefix.size(), kIdDigits);
}

}  // namespace costep::checkpoint::detail
