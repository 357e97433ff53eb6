// Owners of descriptors and mappings.
#pragma once

#include <cstddef>
#include <optional>
#include <utility>

#include "core/function_ref.hpp"
#include "os/process.hpp"

namespace unisono::internal {

class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)), opener_(other.opener_) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(opener_, other.opener_);
    return *this;
  }
  ~Fd();

  // Owns the result of `open`, and has fork() close it in the child. Peers take an open socket to
  // mean that its process is alive, so a child must not keep one open. `open` must not block.
  static Fd close_on_fork(FunctionRef<int()> open);

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
  std::optional<ForkGuard> opener_;  // set by close_on_fork()
};

Fd duplicate(const Fd& fd);

// Raises the soft `ulimit -n`, as far as the hard limit allows, if it leaves no room for `count`
// descriptors of ours beside the program's own. Only groups of hundreds of ranks get there.
void allow_descriptors(size_t count);

// A file of `bytes` zero bytes that is in no file system and cannot shrink. /proc shows its label.
Fd create_memfd(size_t bytes, const char* label = "unisono");

// Makes it at least this long.
void grow_memfd(const Fd& fd, size_t bytes);

// Gives back the pages of a range, which then reads as zeros.
void discard_pages(const Fd& fd, size_t offset, size_t bytes);

class Mapping {
 public:
  Mapping() = default;

  // Maps `fd` shared, or zeroed private memory if it is empty. Pages are allocated at first touch.
  Mapping(const Fd& fd, size_t bytes, size_t offset = 0);

  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), bytes_(other.bytes_) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  std::byte* data() const { return data_; }
  size_t bytes() const { return bytes_; }

 private:
  std::byte* data_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace unisono::internal
