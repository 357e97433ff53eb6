#pragma once

#include <filesystem>

#include "core/text.hpp"
#include "core/token.hpp"

namespace unisono::test {

// A fresh temporary path. The destructor removes it and everything under it.
class Folder {
 public:
  Folder() = default;
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path, ignored);
  }

  const std::filesystem::path path = std::filesystem::temp_directory_path() /
                                     ("unisono-test-" + internal::to_hex(internal::random_token()));
};

}  // namespace unisono::test
