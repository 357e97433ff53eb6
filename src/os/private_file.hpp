// Files that hold secrets, in folders that other hosts may share over NFS.
#pragma once

#include <sys/types.h>

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace unisono::internal {

std::filesystem::path home_folder();

// A path as a person wrote it, where ~ or ~name at the start stands for a home folder.
std::filesystem::path typed_path(std::string_view text);

// Creates the folder and its parents, if need be. A new one is for the user alone.
void make_private_folder(const std::filesystem::path& folder);

// Whether the folder is this user's, and nobody else may open it.
bool is_private_folder(const std::filesystem::path& folder);

// Writes `text` to a new file in `folder` that only the user can read, and returns its path.
std::filesystem::path write_private_draft(const std::filesystem::path& folder,
                                          std::string_view text);

// Returns nothing if the file is not there, or is just being replaced. Throws `system` if it is
// longer than `most_bytes`, if it is not `owner`'s, or if it `is_secret` and others can open it.
std::optional<std::string> read_whole_file(const std::filesystem::path& path, size_t most_bytes,
                                           uid_t owner, bool is_secret);

}  // namespace unisono::internal
