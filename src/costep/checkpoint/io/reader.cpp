#include "costep/checkpoint/io/reader.h"

#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <cstring>

#include "costep/checkpoint/format/checksum.h"
#include "costep/checkpoint/format/manifest.h"
#include "costep/checkpoint/format/plain.h"
#include "costep/checkpoint/io/path.h"

namespace costep::checkpoint::detail {
namespace {

Record whole_record(const Json& node) {
  if (tag_of(node) != kTensorTag) {
    fail("expected a tensor, but the checkpoint has something else");
  }
  Record record = Record::parse(payload_of(node));
  if (!record.is_whole()) {
    fail("the pieces of a tensor do not cover it");
  }
  return record;
}

/// The strides of a tensor without gaps whose dimensions lie in `order`.
std::vector<std::int64_t> strides_of(const Record& record) {
  std::vector<std::int64_t> strides(record.shape.size());
  std::int64_t stride = size_of(record.shape) > 0 ? 1 : 0;
  for (std::size_t i = strides.size(); i-- > 0;) {
    const std::size_t dim = record.order.empty() ? i : record.order[i];
    strides[dim] = std::exchange(stride, stride * record.shape[dim]);
  }
  return strides;
}

template <class T>
const T* data_of(const Value* value) {
  return value != nullptr ? std::get_if<T>(&value->data) : nullptr;
}

}  // namespace

Reader::Reader(std::filesystem::path directory, std::string id, Json files)
    : directory_(std::move(directory)),
      id_(std::move(id)),
      files_(std::move(files)) {
  refresh(directory_);
}

Value Reader::decode(const Json& node, const Value* present) {
  if (!tag_of(node).empty()) {
    return decode_tagged(node, present);
  }
  const Value* model = data_of<at::Tensor>(present) ? present : nullptr;
  if (const auto* items = node.get_if<Json::Array>()) {
    const auto* old = data_of<Value::List>(present);
    Value::List list;
    for (const Json& item : *items) {
      const bool had = old != nullptr && list.size() < old->size();
      list.push_back(decode(item, had ? &(*old)[list.size()] : model));
    }
    return list;
  }
  if (const auto* members = node.get_if<Json::Object>()) {
    const auto* old = data_of<Value::Dict>(present);
    Value::Dict dict;
    for (const auto& [escaped, member] : *members) {
      std::string key = unescape_key(escaped);
      const Value* counterpart = model;
      if (old && dict.size() < old->size() &&
          (*old)[dict.size()].first == key) {
        counterpart = &(*old)[dict.size()].second;
      } else if (old && tag_of(member) != kTensorTag) {
        counterpart = present->find(key);
      }
      Value item = decode(member, counterpart);
      dict.emplace_back(std::move(key), std::move(item));
    }
    return dict;
  }
  if (const auto* flag = node.get_if<bool>()) {
    return *flag;
  }
  if (const auto* whole = node.get_if<std::int64_t>()) {
    return *whole;
  }
  if (const auto* real = node.get_if<double>()) {
    return *real;
  }
  return node.is_null() ? Value() : node.text();
}

Value Reader::decode_tagged(const Json& node, const Value* present) {
  const std::string_view tag = tag_of(node);
  if (tag == kTensorTag || tag == kMeanTag) {
    const auto* model = data_of<at::Tensor>(present);
    return model && model->key_set().has(c10::DispatchKey::Python)
               ? read_like(node, *model)
               : read_tensor(node);
  }
  if (tag == kKeepTag) {
    return present != nullptr ? *present : Value();
  }
  if (const std::optional<double> real = decode_real(node)) {
    return *real;
  }
  if (tag != kBytesTag && tag != kOptimizerTag &&
      std::ranges::count(kValueTags, tag) == 0) {
    fail("the manifest has the unknown tag '", tag, "'");
  }
  Value value = tag == kBytesTag ? from_hex(payload_of(node).text())
                                 : decode(payload_of(node), present);
  value.tag = tag;
  return value;
}

Record Reader::first_record(const Json& node) {
  return whole_record(tag_of(node) == kMeanTag ? payload_of(node).array().at(0)
                                               : node);
}

at::Tensor Reader::read_tensor(const Json& node) {
  const c10::InferenceMode ordinary_tensors(false);
  if (tag_of(node) != kMeanTag) {
    const Record record = whole_record(node);
    if (record.has_boxes()) {
      for (const Piece& piece : pool_ ? std::vector<Piece>() : record.pieces) {
        locate(record, piece);  // which vouches for the size
      }
      at::Tensor whole =
          vector_to_fill(size_of(record.shape), scalar_type_of(*record.dtype))
              .resize_(record.shape);
      read_box(record,
               {std::vector<std::int64_t>(record.shape.size()), record.shape},
               whole);
      return whole;
    }
    const at::Tensor flat = read_range(record, 0, size_of(record.shape));
    return record.order.empty()
               ? flat.view(record.shape).detach()
               : flat.as_strided(record.shape, strides_of(record)).contiguous();
  }
  const Json::Array& terms = payload_of(node).array();
  at::Tensor first = read_tensor(terms.at(0));
  const auto wide = first.is_complex() ? at::kComplexDouble : at::kDouble;
  const at::Tensor sum = first.to(wide);
  for (std::size_t i = 1; i < terms.size(); ++i) {
    sum.add_(read_tensor(terms[i]).to(wide));
  }
  return first.copy_(sum.div_(std::ssize(terms)));
}

at::Tensor Reader::read_run(const Json& node, at::IntArrayRef sizes,
                            at::IntArrayRef strides, std::int64_t begin,
                            std::int64_t end) {
  const bool is_mean = tag_of(node) == kMeanTag;
  const Record record = first_record(node);
  if (sizes != record.shape) {
    fail("the state of a parameter of shape ", sizes, " has shape ",
         at::IntArrayRef(record.shape));
  }
  const std::vector<std::int64_t> order = order_of(sizes, strides);
  if (!is_mean && !record.has_boxes() && order == record.order) {
    return read_range(record, begin, end);
  }
  const at::Tensor whole = read_tensor(node);
  return (order.empty() ? whole : whole.permute(order))
      .reshape({-1})
      .slice(0, begin, end)
      .clone();
}

at::Tensor Reader::read_held(const Record& record, std::int64_t begin,
                             std::int64_t end) {
  at::Tensor flat = vector_to_fill(end - begin, scalar_type_of(*record.dtype));
  const std::int64_t each = record.dtype->bytes;
  for (const Piece& piece : record.pieces) {
    const std::int64_t first = std::max(piece.begin, begin);
    const std::int64_t bytes = (std::min(piece.end, end) - first) * each;
    if (bytes <= 0) {
      continue;
    }
    char* const out =
        static_cast<char*>(flat.mutable_data_ptr()) + (first - begin) * each;
    const std::string name = pool_name(record.bytes(piece), piece.checksum);
    if (const auto held = pool_->find(name); held != pool_->end()) {
      std::memcpy(out,
                  held->second.const_data_ptr<std::uint8_t>() +
                      (first - piece.begin) * each,
                  bytes);
    } else {
      missing_.insert(name);
      std::memset(out, 0, bytes);
    }
  }
  return flat;
}

at::Tensor Reader::read_range(const Record& record, std::int64_t begin,
                              std::int64_t end) {
  if (pool_ != nullptr) {
    return read_held(record, begin, end);
  }
  // The files must vouch for the size before that much is allocated.
  std::vector<std::pair<const Piece*, std::int64_t>> sources;
  for (const Piece& piece : record.pieces) {
    if (std::max(piece.begin, begin) < std::min(piece.end, end)) {
      sources.emplace_back(&piece, locate(record, piece));
    }
  }
  at::Tensor flat = vector_to_fill(end - begin, scalar_type_of(*record.dtype));
  char* const out = static_cast<char*>(flat.mutable_data_ptr());
  const std::int64_t wanted = (end - begin) * record.dtype->bytes;
  std::string unwanted;
  for (const auto& [piece, offset] : sources) {
    const File file = File::open(path_of(piece->file));
    // Positions count bytes from the start of `flat`.
    const std::int64_t first = (piece->begin - begin) * record.dtype->bytes;
    const std::int64_t last = first + record.bytes(*piece);
    Checksum sum;
    for (std::int64_t at = first; at < last;) {
      const std::int64_t boundary = at < 0 ? 0 : at < wanted ? wanted : last;
      const std::int64_t bytes =
          std::min({last, boundary, at + kChunkBytes}) - at;
      const bool is_wanted = at >= 0 && at < wanted;
      unwanted.resize(is_wanted ? 0 : bytes);
      char* const target = is_wanted ? out + at : unwanted.data();
      file.read(offset + at - first, target, bytes);
      sum.add({target, static_cast<std::size_t>(bytes)});
      at += bytes;
    }
    if (sum.hex() != piece->checksum) {
      fail(path_of(piece->file), " is damaged: the checksum of '", piece->key,
           "' is wrong");
    }
  }
  return flat;
}

std::int64_t Reader::locate(const Record& record, const Piece& piece) {
  const std::filesystem::path path = path_of(piece.file);
  auto known = contents_.find(piece.file);
  if (known == contents_.end()) {
    const File file = File::open(path);
    try {
      const std::int64_t size = file.size();
      const std::string start =
          file.read(0, header_bytes(file.read(0, kLengthBytes), size));
      if (Checksum().add(start).hex() !=
          files_.at(piece.file).at("header_checksum").text()) {
        fail("the checksum of its header is wrong");
      }
      Contents contents{parse_header(start, size), std::ssize(start)};
      known = contents_.emplace(piece.file, std::move(contents)).first;
    } catch (const CheckpointError& error) {
      fail(path, " is damaged: ", error.what());
    }
  }
  const auto& [header, start] = known->second;
  const auto entry = header.find(piece.key);
  if (entry == header.end() || entry->second.dtype != record.dtype->stored ||
      entry->second.end - entry->second.begin != record.bytes(piece)) {
    fail(path, " does not have the '", piece.key, "' that the manifest lists");
  }
  return start + entry->second.begin;
}

std::filesystem::path Reader::path_of(const std::string& file) const {
  return directory_ / data_file_name(id_, file);
}

std::string Reader::delegate(Json::Array nodes) const {
  return Json(Json::Object{{"directory", to_hex(directory_.native())},
                           {"id", id_},
                           {"files", files_},
                           {"nodes", std::move(nodes)}})
      .dump();
}

}  // namespace costep::checkpoint::detail
