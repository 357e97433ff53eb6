// The file store. Each key has one file, named by the key's hash and holding only the value. The
// file is written under a temporary name and then renamed, so a reader sees all of a value or none.
#include <sys/stat.h>
#include <unistd.h>

#include <fmt/format.h>

#include <unisono/store.hpp>

#include "core/backoff.hpp"
#include "core/deadline.hpp"
#include "core/errors.hpp"
#include "core/text.hpp"
#include "core/token.hpp"
#include "os/private_file.hpp"
#include "store/common.hpp"

namespace unisono {
namespace internal {
namespace {

class FileStore final : public Store {
 public:
  explicit FileStore(const std::filesystem::path& directory) {
    if (directory.empty()) reject("file store: the path is empty");
    std::error_code error;
    directory_ = std::filesystem::absolute(typed_path(directory.native()), error);
    if (error) throw os_error("file store: cannot find " + directory.string(), error.value());
    make_private_folder(directory_);
    is_private_ = is_private_folder(directory_);
    // A file system may give this user's files another owner, as NFS does with root's.
    caught([&] {
      const std::filesystem::path sample = write_private_draft(directory_, "");
      if (struct stat status{}; stat(sample.c_str(), &status) == 0) owner_ = status.st_uid;
      unlink(sample.c_str());
    });
  }

  bool is_private() const override { return is_private_; }

  void set(std::string_view key, std::string_view value, Millis /*timeout*/) override {
    check_entry(key, value);
    const std::filesystem::path draft = write_private_draft(directory_, value);
    if (rename(draft.c_str(), path_of(key).c_str()) == 0) return;
    const int number = errno;
    unlink(draft.c_str());
    throw os_error("file store: cannot replace " + path_of(key).string(), number);
  }

  std::optional<std::string> get(std::string_view key, Millis timeout) override {
    check_entry(key);
    const Deadline deadline(timeout);
    for (Backoff backoff;; backoff.pause()) {
      auto value =
          read_whole_file(path_of(key), max_value_bytes, owner_, /*is_secret=*/is_private_);
      if (value || deadline.expired()) return value;
    }
  }

 private:
  std::filesystem::path path_of(std::string_view key) const {
    return directory_ / ("key-" + to_hex(digest(key)));
  }

  std::filesystem::path directory_;
  bool is_private_;
  uid_t owner_ = geteuid();
};

}  // namespace
}  // namespace internal

std::shared_ptr<Store> abi3::file_store(const std::filesystem::path& directory) {
  return std::make_shared<internal::FileStore>(directory);
}

}  // namespace unisono
