#include <gmock/gmock.h>

#include "costep/checkpoint/format/checksum.h"
#include "costep/checkpoint/format/manifest.h"
#include "costep/checkpoint/format/tree.h"

namespace costep::checkpoint::detail {
namespace {

TEST(Checksum, DoesNotDependOnHowTheBytesArrive) {
  EXPECT_EQ(Checksum().hex(), "ef46db3751d8e999");
  std::string bytes;
  for (int i = 0; i < 111; ++i) {
    bytes += static_cast<char>(i * i);
  }
  for (std::size_t run = 1; run <= bytes.size(); ++run) {
    Checksum sum;
    for (std::size_t at = 0; at < bytes.size(); at += run) {
      sum.add(bytes.substr(at, run));
    }
    EXPECT_EQ(sum.hex(), "6c76eb6dbd7d89ac") << run;  // by the xxhash package
  }
}

TEST(Json, TakesWhatOtherWritersProduce) {
  const Json json = Json::parse(
      " {\r\n\t\"\\u00e9\\ud83d\\ude00\\u20ac\\/\\n\" : [ 1E+2, -0.0, -7, {} ] "
      "} ");
  EXPECT_EQ(json.dump(), "{\"é😀€/\\n\":[100.0,-0.0,-7,{}]}");
}

TEST(Json, RefusesWhatIsMalformed) {
  for (const std::string& text :
       std::vector<std::string>{"",
                                "[1,]",
                                "[1 2]",
                                "01",
                                "1.",
                                "+1",
                                "NaN",
                                "1e999",
                                "{}x",
                                "\"a",
                                "\"\n\"",
                                R"("\x")",
                                R"("\u12")",
                                R"("\ud800")",
                                R"("\udc00")",
                                "\"\xc0\x80\"",
                                R"({"a":1,"a":2})",
                                "9223372036854775808",
                                "-99999999999999999999",
                                std::string("{}\0", 3),
                                std::string(100'000, '[')}) {
    EXPECT_THROW(Json::parse(text), CheckpointError) << text.substr(0, 30);
  }
}

TEST(Json, NestsAtMost256Deep) {
  const auto nested = [](int depth) {
    return std::string(depth - 1, '[') + "1" + std::string(depth - 1, ']');
  };
  EXPECT_EQ(Json::parse(nested(256)).dump(), nested(256));
  EXPECT_THROW(Json::parse(nested(257)), CheckpointError);
}

// A search for each key would take minutes.
TEST(Json, KeepsTheOrderOfManyKeys) {
  std::string text;
  for (int key = 300'000; key > 0; --key) {
    text += (text.empty() ? "{\"" : ",\"") + std::to_string(key) + "\":0";
  }
  text += '}';
  EXPECT_TRUE(Json::parse(text).dump() == text);
}

TEST(Safetensors, RefusesAHeaderThatDoesNotFitItsFile) {
  const auto parse = [](const Header& header, std::int64_t data_bytes) {
    const std::string start = format_header(header);
    return parse_header(start, std::ssize(start) + data_bytes);
  };
  const HeaderEntry first{"F32", {2}, 0, 8};
  EXPECT_EQ(parse({{"a", first}, {"b", {"U8", {}, 8, 9}}}, 9).at("b").begin, 8);
  EXPECT_THROW(parse({{"a", first}}, 7), CheckpointError);
  EXPECT_THROW(parse({{"a", first}}, 9), CheckpointError);
  EXPECT_THROW(parse({{"a", first}, {"b", first}}, 8), CheckpointError);
  EXPECT_THROW(parse({{"a", {"F32", {3}, 0, 8}}}, 8), CheckpointError);
  EXPECT_THROW(parse({{"a", {"F32", {1LL << 62}, 0, 0}}}, 0), CheckpointError);
}

TEST(Manifest, CannotNameAFileOutsideItsDirectory) {
  Manifest manifest{"0123456789abcdef", 1, Json::Object{{"rank0", Json()}}};
  EXPECT_EQ(Manifest::parse(manifest.dump()).id, manifest.id);
  manifest.files = Json::Object{{"rank0/../../other", Json()}};
  EXPECT_THROW(Manifest::parse(manifest.dump()), CheckpointError);
  manifest = {"../../0123456789"};
  EXPECT_THROW(Manifest::parse(manifest.dump()), CheckpointError);
}

Manifest with_entry(const std::string& node) {
  return {"0123456789abcdef", 1, Json::Object{{"rank0", Json()}},
          Json::Object{{"entry", Json::parse(node)}}};
}

TEST(Manifest, RefusesATagThatIsMisused) {
  for (const char* node :
       {R"({"$keep":null})", R"([{"$mean":[]}])", R"({"$tuple":1})",
        R"({"$shard":{"dtype":"bool","shape":[0],"pieces":[]}})",
        R"({"$set":{}})", R"({"$dict":[[1,2]]})", R"({"$float":"1"})",
        R"({"$bytes":"f"})", R"({"$int":"-"})", R"({"$ndarray":[1]})"}) {
    EXPECT_THROW(Manifest::parse(with_entry(node).dump()), CheckpointError)
        << node;
  }
}

TEST(Manifest, LeavesRoomForLaterKeysAndTags) {
  for (const char* node :
       {R"({"$later":[1]})", R"({"$int":"-99999999999999999999"})",
        R"({"$tensor":{"dtype":"bool","shape":[0],"pieces":[],"later":1}})"}) {
    EXPECT_NO_THROW(Manifest::parse(with_entry(node).dump())) << node;
  }
}

}  // namespace
}  // namespace costep::checkpoint::detail
