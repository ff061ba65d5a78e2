#pragma once

#include <filesystem>

namespace costep::checkpoint::detail {

/// The path that owners, whose working directories differ, can use too. A
/// leading "~" or "~user" is a home folder, as in a shell. Refuses a URL.
std::filesystem::path absolute_path(const std::filesystem::path& path);

/// Lets this host see what others have created or renamed in `directory` and on
/// the way to it. NFS caches each look-up, even of a name that was missing, but
/// checks that cache when the directory that holds the name is opened.
void refresh(const std::filesystem::path& directory);

}  // namespace costep::checkpoint::detail
