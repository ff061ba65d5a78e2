#pragma once

#include <functional>

#include "costep/checkpoint/format/json.h"

namespace costep::checkpoint::detail {

inline constexpr std::int64_t kFormatVersion = 2;
inline constexpr const char* kManifestName = "costep-checkpoint.json";

/// A manifest that a later version of the format has written.
class NewerFormat : public CheckpointError {
 public:
  using CheckpointError::CheckpointError;
};

/// The one file that says what a checkpoint is.
struct Manifest {
  /// Sixteen random hexadecimal digits, which the names of its files share.
  std::string id;

  std::int64_t ranks = 1;

  /// For each file, by its short name: "bytes" and "header_checksum".
  Json files = Json::Object{};

  /// The tree of tree.h.
  Json state = Json::Object{};

  /// Refuses text that is damaged, or whose tensors name no file of its own.
  static Manifest parse(std::string_view text);
  std::string dump() const;
};

/// Refuses a manifest of over 32 MiB unless its checksum fits its very bytes,
/// since junk can take forty times its size once it is parsed. `read` takes an
/// offset and a length.
void check_size(
    std::int64_t bytes,
    const std::function<std::string(std::int64_t, std::int64_t)>& read);

/// The name on disk of the file with a short name such as "rank0".
std::string data_file_name(std::string_view id, std::string_view file);

/// The name of a manifest until it is complete.
std::string draft_name(std::string_view id);

/// Whether one of the two functions above could have returned `name`.
bool is_generated_name(std::string_view name);

/// The id within such a name.
std::string_view id_in(std::string_view name);

}  // namespace costep::checkpoint::detail
