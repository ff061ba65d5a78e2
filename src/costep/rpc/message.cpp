#include "costep/detail/rpc/message.h"

#include <array>
#include <utility>

#include "costep/rpc/error.h"

namespace costep::rpc::detail {
namespace {

const char* name_of(wire::Tag tag) {
  static constexpr std::array kNames = {
      "None",     "a bool", "an integer",      "a float",
      "a string", "bytes",  "a Python object", "a tensor",
      "an RRef",  "a list", "a tuple",         "a dict"};
  return kNames.at(static_cast<size_t>(tag));
}

}  // namespace

void Packer::text(std::string_view value, Tag tag) {
  wire::put(message_.body, tag);
  wire::put_sized(message_.body, value);
}

void Packer::tensor(at::Tensor value) {
  if (!value.defined()) {
    none();
    return;
  }
  put<uint32_t>(Tag::kTensor, message_.tensors.size());
  message_.tensors.push_back(std::move(value));
}

void Packer::reference(std::shared_ptr<Reference> value) {
  put<uint32_t>(Tag::kReference, message_.references.size());
  message_.references.push_back(std::move(value));
}

wire::Tag Unpacker::peek() const {
  if (at_end()) {
    refuse("expected a value, but there are no more");
  }
  return wire::Reader(in_).get<Tag>();
}

void Unpacker::expect(Tag tag) { expect(tag, tag); }

void Unpacker::expect(Tag tag, Tag substitute) {
  const Tag found = peek();
  if (found != tag && found != substitute) {
    refuse("expected ", name_of(tag), ", but got ", name_of(found));
  }
  in_.get<Tag>();
}

bool Unpacker::none() {
  if (peek() != Tag::kNone) {
    return false;
  }
  in_.get<Tag>();
  return true;
}

bool Unpacker::boolean() {
  expect(Tag::kBool);
  return in_.get<uint8_t>() != 0;
}

int64_t Unpacker::integer() {
  expect(Tag::kInt);
  return in_.get<int64_t>();
}

double Unpacker::real() {
  if (peek() == Tag::kInt) {
    return static_cast<double>(integer());
  }
  expect(Tag::kFloat);
  return in_.get<double>();
}

std::string_view Unpacker::text(Tag tag) {
  expect(tag, Tag::kBytes);
  return in_.get_sized();
}

at::Tensor Unpacker::tensor() {
  if (none()) {
    return {};
  }
  expect(Tag::kTensor);
  return message_.tensors.at(in_.get<uint32_t>());
}

std::shared_ptr<Reference> Unpacker::reference() {
  expect(Tag::kReference);
  return message_.references.at(in_.get<uint32_t>());
}

uint64_t Unpacker::open(Tag tag) {
  if (tag == Tag::kMap) {
    expect(tag);
  } else {
    expect(tag, tag == Tag::kList ? Tag::kTuple : Tag::kList);
  }
  return in_.get<uint64_t>();
}

}  // namespace costep::rpc::detail
