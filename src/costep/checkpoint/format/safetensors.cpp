#include "costep/checkpoint/format/safetensors.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

namespace costep::checkpoint::detail {
namespace {

static_assert(std::endian::native == std::endian::little);

// The limit of the format's reference implementation.
constexpr std::int64_t kLongestHeader = 100'000'000;

// A real type comes before the complex type that is stored as it.
constexpr auto kDtypes = std::to_array<Dtype>({
    {"bool", "BOOL", 1},
    {"uint8", "U8", 1},
    {"uint16", "U16", 2},
    {"uint32", "U32", 4},
    {"uint64", "U64", 8},
    {"int8", "I8", 1},
    {"int16", "I16", 2},
    {"int32", "I32", 4},
    {"int64", "I64", 8},
    {"float8_e4m3fn", "F8_E4M3", 1},
    {"float8_e5m2", "F8_E5M2", 1},
    {"bfloat16", "BF16", 2},
    {"float16", "F16", 2},
    {"float32", "F32", 4},
    {"float64", "F64", 8},
    {"complex32", "F16", 4},
    {"complex64", "F32", 8},
    {"complex128", "F64", 16},
});

const Dtype& find_dtype(std::string_view name,
                        std::string_view Dtype::* field) {
  const auto* found = std::ranges::find(kDtypes, name, field);
  if (found == kDtypes.end()) {
    fail("the dtype '", name, "' is unknown");
  }
  return *found;
}

HeaderEntry parse_entry(const std::string& key, const Json& json) {
  const std::vector<std::int64_t> offsets = json.at("data_offsets").counts();
  const Dtype& dtype = find_dtype(json.at("dtype").text(), &Dtype::stored);
  std::vector<std::int64_t> shape = json.at("shape").counts();
  if (offsets.size() != 2 ||
      offsets[1] - offsets[0] != size_of(shape, dtype.bytes)) {
    fail("the offsets of '", key, "' do not fit its shape");
  }
  return {std::string(dtype.stored), std::move(shape), offsets[0], offsets[1]};
}

}  // namespace

const Dtype& dtype_named(std::string_view name) {
  return find_dtype(name, &Dtype::name);
}

std::int64_t size_of(std::span<const std::int64_t> shape,
                     std::int64_t item_bytes) {
  std::int64_t product = item_bytes;
  for (const std::int64_t size : shape) {
    if (__builtin_mul_overflow(product, size, &product)) {
      fail("the size of a tensor overflows");
    }
  }
  return product;
}

std::string format_header(const Header& header) {
  Json::Object members{{kMetadataKey, Json::Object{{"format", "pt"}}}};
  for (const auto& [key, entry] : header) {
    members.emplace_back(
        key,
        Json::Object{{"dtype", entry.dtype},
                     {"shape", entry.shape},
                     {"data_offsets", Json::Array{entry.begin, entry.end}}});
  }
  std::string text = Json(std::move(members)).dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');  // aligns the tensors
  const std::int64_t length = std::ssize(text);
  if (length > kLongestHeader) {
    fail(header.size(), " tensors are too many for one safetensors file");
  }
  return text.insert(0, reinterpret_cast<const char*>(&length), kLengthBytes);
}

std::int64_t header_bytes(std::string_view start, std::int64_t file_bytes) {
  std::int64_t length = -1;
  if (std::ssize(start) >= kLengthBytes) {
    std::memcpy(&length, start.data(), kLengthBytes);
  }
  if (length < 0 || length > kLongestHeader ||
      length + kLengthBytes > file_bytes) {
    fail("the length of its header is impossible");
  }
  return length + kLengthBytes;
}

Header parse_header(std::string_view start, std::int64_t file_bytes) {
  const std::int64_t bytes = header_bytes(start, file_bytes);
  const Json json =
      Json::parse(start.substr(kLengthBytes, bytes - kLengthBytes));
  Header header;
  std::vector<std::pair<std::int64_t, std::int64_t>> ranges;
  for (const auto& [key, member] : json.object()) {
    if (key != kMetadataKey) {
      const HeaderEntry& entry = header[key] = parse_entry(key, member);
      ranges.emplace_back(entry.begin, entry.end);
    }
  }
  std::ranges::sort(ranges);
  ranges.emplace_back(file_bytes - bytes, 0);
  std::int64_t covered = 0;
  for (const auto& [begin, end] : ranges) {
    if (begin != std::exchange(covered, end)) {
      fail("its tensors overlap, or do not cover it");
    }
  }
  return header;
}

}  // namespace costep::checkpoint::detail
