// RAII owners of file descriptors and memory mappings.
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
  // If the program has closed stdin, stdout or stderr, `fd` may have that number, and would get
  // whatever is printed. It is then moved, and the number is held by a descriptor that does
  // nothing.
  explicit Fd(int fd);
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)), opener_(other.opener_) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    std::swap(opener_, other.opener_);
    return *this;
  }
  ~Fd();

  // Owns the descriptor that `open` returns, and closes it in the child of any fork(). Peers take
  // an open socket to mean that its process is alive, so a child must not keep one open. `open`
  // must not block.
  static Fd close_on_fork(FunctionRef<int()> open);

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
  std::optional<ForkGuard> opener_;  // set by close_on_fork()
};

Fd duplicate(const Fd& fd);

// Raises the soft `ulimit -n`, as far as the hard limit allows, if the library's `count`
// descriptors would leave too few for the program. Only groups of hundreds of ranks need that many.
void allow_descriptors(size_t count);

// Creates an anonymous file of `bytes` zero bytes, sealed against shrinking. /proc shows `label`.
Fd create_memfd(size_t bytes, const char* label = "unisono");

// Makes the file at least `bytes` long.
void grow_memfd(const Fd& fd, size_t bytes);

// Frees the pages of a range of the file, which then reads as zeros.
void discard_pages(const Fd& fd, size_t offset, size_t bytes);

class Mapping {
 public:
  Mapping() = default;

  // Maps `fd` as shared memory. An empty `fd` gives zeroed private memory. Pages are allocated at
  // first touch.
  Mapping(const Fd& fd, size_t bytes, size_t offset = 0);

  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), bytes_(other.bytes_) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  // A copy-on-write mapping of a part of `fd`. It is unusable and costs no memory until replace().
  static Mapping spare(const Fd& fd, size_t bytes, size_t offset);
  // Moves a spare over the shared mapping of the same part, at `shared`, whose owner then owns it.
  // That is atomic, so no thread's write is lost. Returns whether it did.
  bool replace(std::byte* shared);

  std::byte* data() const { return data_; }
  size_t bytes() const { return bytes_; }

 private:
  Mapping(int protection, int flags, const Fd& fd, size_t bytes, size_t offset);

  std::byte* data_ = nullptr;
  size_t bytes_ = 0;
};

// The memory that the process has pinned, which counts against `ulimit -l`.
uint64_t pinned_bytes();

}  // namespace unisono::internal
