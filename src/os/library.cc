// Finds a shared library on the linker's path or in pip's folders, and loads it.
#include "os/library.hpp"

#include <dlfcn.h>
#include <glob.h>

#include <filesystem>
#include <sstream>
#include <vector>

#include "core/errors.hpp"
#include "core/text.hpp"

namespace unisono::internal {
namespace {

using std::filesystem::path;

std::vector<path> folders_in(const char* variable) {
  std::vector<path> folders;
  std::istringstream list(environment_variable(variable).value_or(""));
  for (std::string item; std::getline(list, item, ':');) {
    // Skip relative paths, so that code is never loaded from the working directory.
    if (path(item).is_absolute()) folders.emplace_back(item);
  }
  return folders;
}

// The folders where pip puts packages, likeliest first. They are guessed from the environment,
// because running Python to ask would not be safe here.
std::vector<path> package_folders() {
  std::vector<path> folders = folders_in("PYTHONPATH");
  std::vector<path> prefixes;
  std::error_code ignored;
  for (const char* variable : {"VIRTUAL_ENV", "CONDA_PREFIX"}) {
    for (const path& prefix : folders_in(variable)) prefixes.push_back(prefix);
  }
  prefixes.push_back(std::filesystem::read_symlink("/proc/self/exe", ignored).parent_path() / "..");
  for (const path& home : folders_in("HOME")) prefixes.push_back(home / ".local");
  for (const path& programs : folders_in("PATH")) prefixes.push_back(programs / "..");

  for (const path& prefix : prefixes) {
    glob_t found{};
    if (prefix.is_absolute() &&
        glob((prefix / "lib/python3*/*-packages").c_str(), 0, nullptr, &found) == 0)
      folders.insert(folders.end(), found.gl_pathv, found.gl_pathv + found.gl_pathc);
    globfree(&found);
  }
  return folders;
}

}  // namespace

Library::Library(std::string title, const char* file, std::string_view advice,
                 std::string_view pip_folder)
    : title_(std::move(title)), handle_(dlopen(file, RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ != nullptr) return;
  const std::string why = dlerror();
  for (const path& folder : pip_folder.empty() ? std::vector<path>() : package_folders()) {
    handle_ = dlopen((folder / pip_folder / file).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return;
  }
  throw Error(Code::unsupported, fmt::format("{} is not installed ({}). {}", title_, why, advice));
}

void* Library::symbol(const char* name) const {
  if (void* address = dlsym(handle_, name)) return address;
  throw Error(Code::unsupported, fmt::format("{} is too old: it has no {}", title_, name));
}

}  // namespace unisono::internal
