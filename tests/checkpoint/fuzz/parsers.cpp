// A libFuzzer target for what reads a checkpoint. An input is taken as a
// safetensors file, a manifest, and the content of a manifest whose checksum is
// right. `./dev soak fuzz` runs it.

#include <cstdlib>

#include "costep/checkpoint/format/checksum.h"
#include "costep/checkpoint/format/manifest.h"
#include "costep/checkpoint/format/resolve.h"

namespace {

using namespace costep::checkpoint;
using namespace costep::checkpoint::detail;

void expect_true(bool condition) {
  if (!condition) {
    std::abort();
  }
}

void allow_refusal(const auto& parse) {
  try {
    parse();
  } catch (const CheckpointError&) {  // NOLINT(bugprone-empty-catch)
  }
}

void read_header(std::string_view file) {
  const std::int64_t size = std::ssize(file);
  for (const auto& [key, entry] : parse_header(file, size)) {
    expect_true(entry.begin <= entry.end &&
                entry.end <= size - header_bytes(file, size));
  }
}

void read_content(std::string_view text) {
  const Json json = Json::parse(text);
  Json again;
  allow_refusal([&] { again = Json::parse(json.dump()); });
  expect_true(again == json);

  const Manifest manifest = Manifest::parse(
      R"({"format":"costep-checkpoint","version":1,"checksum":")" +
      Checksum().add(text).hex() + R"(","content":)" + std::string(text) + "}");
  for (const auto& file : manifest.files.object()) {
    expect_true(is_generated_name(data_file_name(manifest.id, file.first)));
  }
  const std::int64_t saved = manifest.ranks;
  const std::vector<Audience> audiences{
      {0, 1, saved, {{"", OnResize::kRefuse}}},
      {0, 1, saved, {{"", OnResize::kMean}}},
      {0, 1, saved, {{"", OnResize::kFirst}}},
      {0, 1, saved, {{"", OnResize::kKeep}}},
      {.saved_ranks = saved, .is_outsider = true},
      {saved - 1, saved, saved},
      {saved - 1, saved, saved, {}, {"", "model"}}};
  for (const Audience& audience : audiences) {
    allow_refusal([&] { resolve(manifest.state, "", audience); });
  }
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::string_view input(reinterpret_cast<const char*>(data), size);
  allow_refusal([&] { read_header(input); });
  allow_refusal([&] { Manifest::parse(input); });
  allow_refusal([&] { read_content(input); });
  allow_refusal([&] { read_content(Json::parse(input).at("content").dump()); });
  return 0;
}
