// The resources that this process holds.
#pragma once

#include <malloc.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "support/child.hpp"

namespace unisono::test {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
inline constexpr bool kIsSanitized = true;
#else
inline constexpr bool kIsSanitized = false;
#endif

struct Usage {
  static Usage now() {
    const auto entries = [](const char* folder) {
      return std::distance(std::filesystem::directory_iterator(folder), {});
    };
    // How much freed memory the allocator keeps depends on how the threads happened to overlap.
    malloc_trim(0);
    // Leaves out file-backed pages, such as code, which are loaded whenever a path first runs.
    long pages = 0;
    long file_pages = 0;
    std::ifstream("/proc/self/statm") >> pages >> pages >> file_pages;
    return {entries("/proc/self/fd"), entries("/proc/self/task"),
            (pages - file_pages) * getpagesize()};
  }

  long descriptors;
  long threads;
  long resident_bytes;
};

// A thread that has been joined stays listed for a moment, and a sanitizer may start one of its
// own.
inline void expect_no_more_handles_than(const Usage& before) {
  eventually([&] {
    const Usage now = Usage::now();
    return now.descriptors <= before.descriptors &&
           now.threads <= before.threads + (kIsSanitized ? 1 : 0);
  });
}

}  // namespace unisono::test
