#include "costep/rpc/wire/format.h"

#include <algorithm>
#include <array>
#include <utility>

namespace costep::rpc::detail::wire {
namespace {

constexpr uint64_t kMinArrayBytes = 8;
constexpr uint64_t kReferenceBytes = 20;
constexpr const char* kTooLarge = "a message is over the limit of 64 GiB";

// With dense strides, no element lies outside the array's bytes.
void check_strides(const Array& array) {
  std::array<std::pair<int64_t, int64_t>, kMaxDimensions> dimensions;
  auto end = dimensions.begin();
  for (size_t i = 0; i < array.sizes.size(); ++i) {
    require(array.strides[i] >= 0, "a stride is negative");
    if (array.sizes[i] > 1) {
      *end++ = {array.strides[i], array.sizes[i]};
    }
  }
  if (array.bytes() == 0) {
    return;
  }
  std::sort(dimensions.begin(), end);
  int64_t expected = 1;
  for (auto it = dimensions.begin(); it != end; ++it) {
    require(it->first == expected, "an array's strides are not dense");
    expected *= it->second;
  }
}

Array get_array(Reader& in) {
  Array array;
  array.dtype = in.get<uint8_t>();
  array.item_bytes = in.get<uint8_t>();
  array.role = in.get<uint8_t>();
  const auto dimensions = in.get<uint8_t>();
  array.block = in.get<uint32_t>();
  require(dimensions <= in.rest().size() / 16, "the data end too early");
  array.sizes.resize(dimensions);
  array.strides.resize(dimensions);
  for (size_t i = 0; i < dimensions; ++i) {
    array.sizes[i] = in.get<int64_t>();
    array.strides[i] = in.get<int64_t>();
  }
  return array;
}

// NOLINTNEXTLINE(misc-no-recursion): bounded by kMaxNesting
void skip_value(Reader& in, uint32_t nesting) {
  switch (const auto tag = in.get<Tag>()) {
    case Tag::kNone:
      return;
    case Tag::kBool:
      require(in.get<uint8_t>() <= 1, "a bool is neither 0 nor 1");
      return;
    case Tag::kInt:
    case Tag::kFloat:
      in.take(8);
      return;
    case Tag::kString:
    case Tag::kBytes:
    case Tag::kPickle:
      in.get_sized();
      return;
    case Tag::kTensor:
    case Tag::kReference:
      in.take(4);
      return;
    case Tag::kList:
    case Tag::kTuple:
    case Tag::kMap:
      require(nesting < kMaxNesting, "containers nest more than 64 deep");
      for (auto count = in.get<uint64_t>(); count > 0; --count) {
        skip_value(in, nesting + 1);
        if (tag == Tag::kMap) {
          skip_value(in, nesting + 1);
        }
      }
      return;
  }
  throw Malformed("a value has an unknown tag");
}

}  // namespace

uint64_t Array::bytes() const {
  if (std::ranges::find(sizes, 0) != sizes.end()) {
    return 0;
  }
  uint64_t total = item_bytes;
  for (const int64_t size : sizes) {
    require(!__builtin_mul_overflow(total, size, &total), kTooLarge);
  }
  require(total <= kMaxPacketBytes, kTooLarge);
  return total;
}

void put_prefix(std::string& out, Prefix prefix) {
  put(out, kMagic);
  put(out, kVersion);
  put(out, prefix.type);
  put(out, prefix.source);
}

Prefix get_prefix(Reader& in) {
  require(in.get<uint32_t>() == kMagic, "not a frame of costep's");
  require(in.get<uint8_t>() == kVersion, "another version of the format");
  const Prefix prefix{in.get<FrameType>(), in.get<uint32_t>()};
  require(prefix.type <= FrameType::kParting, "an unknown type of frame");
  return prefix;
}

void put_head(std::string& out, const Head& head) {
  const Header& header = head.header;
  put(out, header.kind);
  put<uint8_t>(out, header.grad_enabled);
  put(out, header.depth);
  for (const uint64_t field :
       {header.id, header.creates, header.credit, header.context,
        header.first_send, head.body_bytes}) {
    put(out, field);
  }
  put<uint32_t>(out, head.arrays.size());
  put<uint32_t>(out, head.references.size());
  for (const Array& array : head.arrays) {
    put(out, array.dtype);
    put(out, array.item_bytes);
    put(out, array.role);
    put<uint8_t>(out, array.sizes.size());
    put(out, array.block);
    for (size_t i = 0; i < array.sizes.size(); ++i) {
      put(out, array.sizes[i]);
      put(out, array.strides[i]);
    }
  }
  for (const Reference& reference : head.references) {
    put(out, reference.owner);
    put(out, reference.id);
    put(out, reference.claim);
  }
}

Head get_head(Reader& in) {
  Head head;
  Header& header = head.header;
  header.kind = in.get<Kind>();
  require(header.kind <= Kind::kFinished, "an unknown kind of packet");
  header.grad_enabled = in.get<uint8_t>() != 0;
  header.depth = in.get<uint8_t>();
  for (uint64_t* field :
       {&header.id, &header.creates, &header.credit, &header.context,
        &header.first_send, &head.body_bytes}) {
    *field = in.get<uint64_t>();
  }
  const auto arrays = in.get<uint32_t>();
  const auto references = in.get<uint32_t>();
  require(arrays <= kMaxArrays && references <= kMaxReferences &&
              arrays * kMinArrayBytes + references * kReferenceBytes <=
                  in.rest().size(),
          "a head declares more than it can hold");
  head.arrays.reserve(arrays);
  for (uint32_t i = 0; i < arrays; ++i) {
    head.arrays.push_back(get_array(in));
  }
  head.references.resize(references);
  for (Reference& reference : head.references) {
    reference = {in.get<uint32_t>(), in.get<uint64_t>(), in.get<uint64_t>()};
  }
  check_limits(head);
  return head;
}

void check_limits(const Head& head) {
  require(head.arrays.size() <= kMaxArrays,
          "a message is over the limit of 262144 tensors");
  require(head.references.size() <= kMaxReferences,
          "a message is over the limit of 262144 references");
  require(head.body_bytes <= kMaxPacketBytes, kTooLarge);
  uint64_t total = head.body_bytes;
  for (const Array& array : head.arrays) {
    require(array.sizes.size() <= kMaxDimensions,
            "a tensor is over the limit of 64 dimensions");
    require(array.item_bytes > 0, "an element has no bytes");
    require(std::ranges::all_of(array.sizes, [](auto n) { return n >= 0; }),
            "a size is negative");
    check_strides(array);
    total += array.bytes();
    require(total <= kMaxPacketBytes, kTooLarge);
  }
}

void check_body(std::string_view body) {
  for (Reader in(body); !in.rest().empty();) {
    skip_value(in, 0);
  }
}

}  // namespace costep::rpc::detail::wire
