// Shared libraries that are loaded at run time, and stay loaded.
#pragma once

#include <string>
#include <string_view>

namespace unisono::internal {

class Library {
 public:
  // Searches where the dynamic linker does, and then under `pip_folder` in the Python installations
  // that the environment points to. Throws `unsupported`, with `title` and `advice` in the message.
  Library(std::string title, const char* file, std::string_view advice,
          std::string_view pip_folder = {});

  // Throws `unsupported` if there is no such symbol.
  template <class Function>
  void find(Function*& function, const char* name) const {
    function = reinterpret_cast<Function*>(symbol(name));
  }

 private:
  void* symbol(const char* name) const;

  std::string title_;
  void* handle_;
};

}  // namespace unisono::internal
