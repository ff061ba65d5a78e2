#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "costep/detail/rpc/bytes.h"

namespace costep::rpc::detail {

class Reference;

/// The arguments or the result of a call: tagged values, with their tensors and
/// references beside them.
struct Message {
  std::string body;
  std::vector<at::Tensor> tensors;
  std::vector<std::shared_ptr<Reference>> references;
};

/// Appends values to a message. A container is its tag and count, which `open`
/// writes, and then its items.
class Packer {
 public:
  using Tag = wire::Tag;

  explicit Packer(Message& message) : message_(message) {}

  void none() { wire::put(message_.body, Tag::kNone); }
  void boolean(bool value) { put<uint8_t>(Tag::kBool, value); }
  void integer(int64_t value) { put(Tag::kInt, value); }
  void real(double value) { put(Tag::kFloat, value); }
  void text(std::string_view value, Tag tag = Tag::kString);
  void tensor(at::Tensor value);
  void reference(std::shared_ptr<Reference> value);
  void open(Tag tag, uint64_t count) { put(tag, count); }

  Message& message() { return message_; }

 private:
  template <class T>
  void put(Tag tag, T value) {
    wire::put(message_.body, tag);
    wire::put(message_.body, value);
  }

  Message& message_;
};

/// Reads a message's values in order. Asking for the wrong type throws a
/// UsageError that names both types.
class Unpacker {
 public:
  using Tag = wire::Tag;

  explicit Unpacker(const Message& message)
      : message_(message), in_(message.body) {}

  bool at_end() const { return in_.rest().empty(); }
  Tag peek() const;

  /// Takes the next value if it is None.
  bool none();
  bool boolean();
  int64_t integer();
  /// An integer will do.
  double real();
  /// Bytes will do for a string.
  std::string_view text(Tag tag = Tag::kString);
  /// None is the undefined tensor.
  at::Tensor tensor();
  std::shared_ptr<Reference> reference();
  /// Returns the count. A list and a tuple stand in for each other.
  uint64_t open(Tag tag);

  const Message& message() const { return message_; }

 private:
  void expect(Tag tag);
  void expect(Tag tag, Tag substitute);

  const Message& message_;
  wire::Reader in_;
};

}  // namespace costep::rpc::detail
