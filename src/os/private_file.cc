// Creating and reading private files.
#include "os/private_file.hpp"

#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>

#include "core/errors.hpp"
#include "core/text.hpp"
#include "os/handles.hpp"

namespace unisono::internal {
namespace {

Error file_error(std::string_view verb, const std::filesystem::path& path, int number = errno) {
  return os_error(fmt::format("cannot {} {}", verb, path.string()), number);
}

bool is_closed_to_others(const struct stat& status) {
  return (status.st_mode & (S_IRWXG | S_IRWXO)) == 0;
}

// Of this user, if `name` is empty.
std::filesystem::path home_of(const std::string& name) {
  passwd entry{};
  passwd* found = nullptr;
  std::array<char, 4096> texts{};
  name.empty() ? getpwuid_r(geteuid(), &entry, texts.data(), texts.size(), &found)
               : getpwnam_r(name.c_str(), &entry, texts.data(), texts.size(), &found);
  if (found != nullptr) return entry.pw_dir;
  throw Error(Code::system, (name.empty() ? "this user" : quote(name, 80)) + " has no home folder");
}

}  // namespace

std::filesystem::path home_folder() {
  const std::optional<std::string> home = environment_variable("HOME");
  return home ? std::filesystem::path(*home) : home_of("");
}

std::filesystem::path typed_path(std::string_view text) {
  if (!text.starts_with('~')) return text;
  const std::string name(text.substr(1, text.find('/') - 1));
  return (name.empty() ? home_folder() : home_of(name)) += text.substr(1 + name.size());
}

void make_private_folder(const std::filesystem::path& folder) {
  const std::filesystem::path whole = folder.has_filename() ? folder : folder.parent_path();
  std::error_code error;
  std::filesystem::create_directories(whole.parent_path(), error);
  if (error) throw file_error("create", folder, error.value());
  if (mkdir(whole.c_str(), S_IRWXU) != 0 && errno != EEXIST) throw file_error("create", folder);
  if (!std::filesystem::is_directory(whole, error)) throw file_error("create", folder, ENOTDIR);
}

bool is_private_folder(const std::filesystem::path& folder) {
  struct stat status{};
  return stat(folder.c_str(), &status) == 0 && status.st_uid == geteuid() &&
         is_closed_to_others(status);
}

std::filesystem::path write_private_draft(const std::filesystem::path& folder,
                                          std::string_view text) {
  std::filesystem::path path = folder / ("draft-" + to_hex(random_token()));
  const Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (!file) throw file_error("create", path);
  while (!text.empty()) {
    const ssize_t written = write(file.get(), text.data(), text.size());
    if (written > 0) text.remove_prefix(written);
    if (written >= 0 || errno == EINTR) continue;
    const int number = errno;
    unlink(path.c_str());
    throw file_error("write", path, number);
  }
  return path;
}

std::optional<std::string> read_whole_file(const std::filesystem::path& path, size_t most_bytes,
                                           uid_t owner, bool is_secret) {
  // NFS remembers for up to a minute that a name was missing, unless its folder is opened anew.
  static_cast<void>(Fd(open(path.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)));
  // It gives ESTALE for a file that another host has replaced since it was looked up.
  const auto nothing_yet = [&](std::string_view verb) {
    if (errno != ENOENT && errno != EINTR && errno != ESTALE) throw file_error(verb, path);
    return std::nullopt;
  };
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (!file || fstat(file.get(), &status) != 0) return nothing_yet("open");
  if (!S_ISREG(status.st_mode) || static_cast<size_t>(status.st_size) > most_bytes)
    throw Error(Code::system, fmt::format("{} is not one of Unisono's files", path.string()));
  if (status.st_uid != owner || (is_secret && !is_closed_to_others(status))) {
    throw Error(Code::system,
                fmt::format("{} must belong to this user, and have mode 600", path.string()));
  }
  std::string text(status.st_size, '\0');
  for (size_t done = 0; done < text.size();) {
    const ssize_t got = read(file.get(), &text[done], text.size() - done);
    if (got < 0) return nothing_yet("read");
    if (got == 0) return std::nullopt;
    done += got;
  }
  return text;
}

}  // namespace unisono::internal
