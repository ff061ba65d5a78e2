#include "costep/checkpoint/io/writer.h"

#include <ATen/Parallel.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <set>

#include "costep/checkpoint/format/checksum.h"
#include "costep/checkpoint/format/manifest.h"
#include "costep/checkpoint/format/plain.h"
#include "costep/checkpoint/io/file.h"
#include "costep/kernels/copy.h"

namespace costep::checkpoint::detail {
namespace {

/// The elements in the usual order on the CPU; a copy only if need be.
at::Tensor packed(const at::Tensor& tensor) {
  return tensor.detach().resolve_conj().resolve_neg().cpu().contiguous();
}

std::string_view bytes_of(const at::Tensor& dense) {
  return {static_cast<const char*>(dense.const_data_ptr()), dense.nbytes()};
}

/// A new file that is written through a buffer, which stays in the cache.
class Output {
 public:
  explicit Output(const std::filesystem::path& path)
      : file_(File::create(path)) {}

  void append(std::string_view bytes, Checksum* sum = nullptr) {
    // The disk works on each stretch while the next is being written.
    constexpr std::int64_t kStretch = 8 * kChunkBytes;
    while (!bytes.empty()) {
      const std::size_t filled = buffer_.size();
      buffer_ += bytes.substr(0, kChunkBytes - filled);
      bytes.remove_prefix(buffer_.size() - filled);
      if (sum != nullptr) {
        sum->add(std::string_view(buffer_).substr(filled));
      }
      if (buffer_.size() == kChunkBytes) {
        file_.write(buffer_);
        buffer_.clear();
        written_ += kChunkBytes;
        if (written_ % kStretch == 0) {
          file_.start_sync(written_ - kStretch, kStretch);
        }
      }
    }
  }

  void finish() const {
    file_.write(buffer_);
    file_.sync();
  }

 private:
  File file_;
  std::string buffer_;
  std::int64_t written_ = 0;
};

}  // namespace

Writer::Writer(std::filesystem::path directory, std::string id,
               std::string file)
    : directory_(std::move(directory)),
      id_(std::move(id)),
      file_(std::move(file)) {}

Json Writer::encode(const Value& value, const std::string& path, int depth) {
  if (depth > kMaxNesting) {
    refuse("'", path, "' is nested more than ", kMaxNesting, " deep");
  }
  if (value.on_resize) {
    policies_[path] = *value.on_resize;
  }
  const auto* text = std::get_if<std::string>(&value.data);
  if (text != nullptr && (value.tag == kBytesTag || !is_utf8(*text))) {
    return tagged(kBytesTag, to_hex(*text));
  }
  Json node = encode_data(value, path, depth);
  if (value.tag.empty()) {
    return node;
  }
  if (std::ranges::count(kValueTags, value.tag) == 0) {
    refuse("'", path, "' has the unknown tag '", value.tag, "'");
  }
  if (auto* items = node.get_if<Json::Array>(); items && value.tag == kSetTag) {
    sort_set(*items);
  }
  return tagged(value.tag, std::move(node));
}

Json Writer::encode_data(const Value& value, const std::string& path,
                         int depth) {
  return std::visit(
      [&]<class T>(const T& data) -> Json {
        if constexpr (std::same_as<T, std::monostate>) {
          return {};
        } else if constexpr (std::same_as<T, double>) {
          return encode_real(data);
        } else if constexpr (std::same_as<T, at::Tensor>) {
          if (const auto part = local_part_of(data)) {
            return encode_distributed(*part, data.sizes(), path);
          }
          const Record record{
              &dtype_of(data, path), data.sizes().vec(), {}, {add(data, path)}};
          return tagged(kTensorTag, record.to_json());
        } else if constexpr (std::same_as<T, Value::List>) {
          Json::Array items;
          for (const Value& item : data) {
            items.push_back(encode(
                item, join(path, std::to_string(items.size())), depth + 1));
          }
          return items;
        } else if constexpr (std::same_as<T, Value::Dict>) {
          Json::Object members;
          std::set<std::string_view> seen;
          for (const auto& [key, item] : data) {
            if (!is_utf8(key) || !seen.insert(key).second) {
              refuse("'", path,
                     "' has a key that is repeated, or is not UTF-8");
            }
            const std::string escaped = escape_key(key);
            members.emplace_back(escaped,
                                 encode(item, join(path, escaped), depth + 1));
          }
          return members;
        } else {
          return data;
        }
      },
      value.data);
}

Json Writer::encode_shard(const at::Tensor& run, std::int64_t begin,
                          at::IntArrayRef sizes, at::IntArrayRef strides,
                          const std::string& path) {
  Record record{&dtype_of(run, path), sizes.vec(), order_of(sizes, strides)};
  if (run.numel() > 0) {
    Piece& piece = record.pieces.emplace_back(add(run, path));
    piece.begin += begin;
    piece.end += begin;
  }
  return tagged(kShardTag, record.to_json());
}

Piece Writer::add(const at::Tensor& tensor, const std::string& path) {
  return {0, tensor.numel(), "", key_of(tensor, path), ""};
}

std::string Writer::key_of(const at::Tensor& tensor, const std::string& path) {
  const Dtype& dtype = dtype_of(tensor, path);
  std::string& key = keys_[{tensor.const_data_ptr(), &dtype, tensor.is_conj(),
                            tensor.is_neg(), tensor.get_device(),
                            tensor.sizes().vec(), tensor.strides().vec()}];
  if (key.empty()) {
    key = path;
    while (key.empty() || key == kMetadataKey || items_.contains(key)) {
      key += '~';
    }
    items_[key] = {tensor, &dtype};
  }
  return key;
}

void Writer::copy_tensors(std::vector<at::Tensor>& buffers) {
  const c10::InferenceMode lasting_tensors(false);
  buffers.resize(items_.size());
  for (auto buffer = buffers.begin(); auto& [key, item] : items_) {
    const at::Tensor source = item.tensor.detach();
    if (!buffer->defined() || buffer->numel() != source.numel() ||
        buffer->dtype() != source.dtype()) {
      buffer->reset();
      *buffer = vector_to_fill(source.numel(), source.scalar_type());
    }
    item.tensor = (buffer++)->view(source.sizes());
    if (source.is_cpu() && source.is_contiguous() &&
        at::get_num_threads() == 1) {
      kernels::copy_past_cache(item.tensor.mutable_data_ptr(),
                               packed(source).const_data_ptr(),
                               source.nbytes());
    } else {
      item.tensor.copy_(source);
    }
  }
  has_copies_ = true;
}

const std::string& Writer::checksum_of(const std::string& key) {
  Item& item = items_.at(key);
  if (item.checksum.empty()) {
    item.checksum = Checksum().add(bytes_of(packed(item.tensor))).hex();
  }
  return item.checksum;
}

void Writer::add_checksums(Json& tree) {
  for_each_piece(tree, [&](const Record&, Piece& piece) {
    if (piece.file.empty()) {
      piece.checksum = checksum_of(piece.key);
    }
  });
}

void Writer::write(const Json::Array& keys) {
  if (keys.empty()) {
    return;
  }
  std::vector<std::pair<const std::string, Item>*> items;
  for (const Json& key : keys) {
    items.push_back(&*items_.find(key.text()));
  }
  // With the widest elements first, every tensor is aligned.
  std::ranges::sort(items, {}, [](const auto* item) {
    return std::pair(-item->second.dtype->bytes, std::string_view(item->first));
  });
  Header header;
  std::int64_t end = 0;
  for (const auto* item : items) {
    const auto& [tensor, dtype, checksum] = item->second;
    HeaderEntry& entry = header[item->first];
    entry = {std::string(dtype->stored), tensor.sizes().vec(), end,
             end + tensor.numel() * dtype->bytes};
    if (dtype->is_complex()) {
      entry.shape.push_back(2);
    }
    end = entry.end;
  }

  Output file(directory_ / data_file_name(id_, file_));
  const std::string start = format_header(header);
  file.append(start);
  for (auto* item : items) {
    const at::Tensor dense = packed(item->second.tensor);
    std::string& checksum = item->second.checksum;
    // What is summed is the very copy that is written, so the file is sound
    // even if another thread changes a tensor.
    Checksum sum;
    const bool is_known = has_copies_ && !checksum.empty();
    file.append(bytes_of(dense), is_known ? nullptr : &sum);
    if (checksum.empty()) {
      checksum = sum.hex();
    } else if (!is_known && checksum != sum.hex()) {
      fail("'", item->first, "' changed while it was being saved");
    }
  }
  file.finish();
  files_.emplace_back(
      file_, Json::Object{{"bytes", std::ssize(start) + end},
                          {"header_checksum", Checksum().add(start).hex()}});
}

void Writer::write_all(Json& tree) {
  Json::Array keys;
  for (const auto& item : items_) {
    keys.emplace_back(item.first);
  }
  write(keys);
  for_each_piece(tree, [&](const Record&, Piece& piece) {
    if (piece.file.empty()) {
      piece.file = file_;
      piece.checksum = items_.at(piece.key).checksum;
    }
  });
}

Pool Writer::pool() const {
  Pool pieces;
  for (const auto& [key, item] : items_) {
    const at::Tensor bytes = item.tensor.view({-1}).view(at::kByte);
    pieces.emplace(pool_name(bytes.numel(), item.checksum), bytes);
  }
  return pieces;
}

std::string Writer::delegate(Json::Array paths) {
  if (directory_.empty()) {
    refuse("a snapshot cannot hold what lies on other RPC workers");
  }
  return Json(Json::Object{{"directory", to_hex(directory_.native())},
                           {"id", id_},
                           {"file", c10::str(file_, "-owner", delegates_++)},
                           {"paths", std::move(paths)}})
      .dump();
}

Json::Array Writer::adopt(const std::string& reply) {
  const Json json = Json::parse(reply);
  const Json::Object& files = json.at("files").object();
  files_.insert(files_.end(), files.begin(), files.end());
  return json.at("nodes").array();
}

}  // namespace costep::checkpoint::detail
