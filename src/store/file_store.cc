// The file store. Each key has one file, named by the key's hash and holding only the value. The
// file is written under a temporary name and then renamed, so a reader sees all of a value or none.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fmt/format.h>

#include <unisono/store.hpp>

#include "core/backoff.hpp"
#include "core/deadline.hpp"
#include "core/errors.hpp"
#include "core/text.hpp"
#include "core/token.hpp"
#include "os/handles.hpp"
#include "store/common.hpp"

namespace unisono {
namespace internal {
namespace {

[[noreturn]] void fail(std::string_view verb, const std::filesystem::path& path) {
  const int number = errno;
  throw os_error(fmt::format("file store: cannot {} {}", verb, path.string()), number);
}

void write_new_file(const std::filesystem::path& path, std::string_view text) {
  const Fd file(open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (!file) fail("create", path);
  while (!text.empty()) {
    const ssize_t written = write(file.get(), text.data(), text.size());
    if (written < 0 && errno != EINTR) fail("write", path);
    if (written > 0) text.remove_prefix(written);
  }
}

std::optional<std::string> read_file(const std::filesystem::path& path) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!file && (errno == ENOENT || errno == EINTR)) return std::nullopt;
  struct stat status{};
  if (!file || fstat(file.get(), &status) != 0) fail("open", path);
  if (!S_ISREG(status.st_mode) || static_cast<size_t>(status.st_size) > Store::max_value_bytes) {
    throw Error(Code::system, fmt::format("file store: {} is not one of its files", path.string()));
  }
  std::string text(status.st_size, '\0');
  for (size_t done = 0; done < text.size();) {
    const ssize_t got = read(file.get(), &text[done], text.size() - done);
    if (got < 0 && errno != EINTR) fail("read", path);
    if (got == 0) return std::nullopt;
    if (got > 0) done += got;
  }
  return text;
}

class FileStore final : public Store {
 public:
  explicit FileStore(const std::filesystem::path& directory) {
    if (directory.empty()) throw Error(Code::invalid_argument, "file store: the path is empty");
    std::error_code error;
    directory_ = std::filesystem::absolute(directory, error);
    if (!error) std::filesystem::create_directories(directory_, error);
    if (error) {
      throw os_error(fmt::format("file store: cannot create {}", directory.string()),
                     error.value());
    }
  }

  void set(std::string_view key, std::string_view value, Millis /*timeout*/) override {
    check_entry(key, value);
    const auto draft = directory_ / ("draft-" + to_hex(random_token()));
    try {
      write_new_file(draft, value);
      if (rename(draft.c_str(), path_of(key).c_str()) != 0) fail("replace", path_of(key));
    } catch (...) {
      unlink(draft.c_str());
      throw;
    }
  }

  std::optional<std::string> get(std::string_view key, Millis timeout) override {
    check_entry(key);
    const Deadline deadline(timeout);
    for (Backoff backoff;; backoff.pause()) {
      auto value = read_file(path_of(key));
      if (value || deadline.expired()) return value;
    }
  }

 private:
  std::filesystem::path path_of(std::string_view key) const {
    return directory_ / ("key-" + to_hex(digest(key)));
  }

  std::filesystem::path directory_;
};

}  // namespace
}  // namespace internal

std::shared_ptr<Store> abi2::file_store(const std::filesystem::path& directory) {
  return std::make_shared<internal::FileStore>(directory);
}

}  // namespace unisono
