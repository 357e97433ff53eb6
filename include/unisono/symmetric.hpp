// Symmetric memory: every rank has a copy of an array, and can reach the other ranks' copies.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <utility>

#include <unisono/buffer.hpp>
#include <unisono/export.h>

namespace unisono::internal {
struct Access;
class Allocation;
}  // namespace unisono::internal

namespace unisono::inline abi3 {

/// How Communicator::put_signal changes the signal. Either is atomic.
enum class SignalOp { set, add };

/// What Communicator::wait_signal waits for: the signal on the left, the value on the right.
enum class Compare { eq, ne, gt, ge, lt, le };

/// Owns this rank's copy of an array from Communicator::allocate. The copy starts as zeros, is
/// aligned to a page, and may outlive its communicator. Move-only; const methods are thread-safe.
///
/// Destruction is local and never waits. Once every rank has destroyed its buffer, the memory is
/// reclaimed by the next allocate, or with the communicator.
class UNISONO_API SymmetricBuffer {
 public:
  /// No elements.
  SymmetricBuffer() noexcept;
  SymmetricBuffer(SymmetricBuffer&& other) noexcept;
  SymmetricBuffer& operator=(SymmetricBuffer&& other) noexcept;
  ~SymmetricBuffer();

  Buffer buffer() const noexcept { return own_; }
  operator Buffer() const& noexcept { return own_; }
  operator ConstBuffer() const& noexcept { return own_; }
  operator Buffer() const&& = delete;
  operator ConstBuffer() const&& = delete;

  /// As Buffer::slice.
  Buffer slice(std::size_t offset, std::size_t count) const { return own_.slice(offset, count); }

  /// The copy that `rank` owns, which may be read and written directly for as long as this object
  /// lives. Throws `invalid_argument` if there is no such rank, and `unsupported` if its memory is
  /// out of reach, as on another host.
  Buffer peer(int rank) const;

 private:
  friend struct internal::Access;

  std::unique_ptr<internal::Allocation> allocation_;
  Buffer own_;
};

/// A SymmetricBuffer of T, and a contiguous range.
template <Element T>
class SymmetricArray {
 public:
  SymmetricArray() noexcept = default;

  T* data() noexcept { return static_cast<T*>(buffer_.buffer().data()); }
  const T* data() const noexcept { return static_cast<const T*>(buffer_.buffer().data()); }
  std::size_t size() const noexcept { return buffer_.buffer().count(); }
  bool empty() const noexcept { return size() == 0; }

  T* begin() noexcept { return data(); }
  T* end() noexcept { return data() + size(); }
  const T* begin() const noexcept { return data(); }
  const T* end() const noexcept { return data() + size(); }
  T& operator[](std::size_t index) noexcept { return data()[index]; }
  const T& operator[](std::size_t index) const noexcept { return data()[index]; }

  Buffer slice(std::size_t offset, std::size_t count) { return buffer_.slice(offset, count); }
  ConstBuffer slice(std::size_t offset, std::size_t count) const {
    return buffer_.slice(offset, count);
  }

  /// As SymmetricBuffer::peer, with its errors.
  std::span<T> peer(int rank) { return {static_cast<T*>(buffer_.peer(rank).data()), size()}; }
  std::span<const T> peer(int rank) const {
    return {static_cast<const T*>(buffer_.peer(rank).data()), size()};
  }

 private:
  friend class Communicator;

  explicit SymmetricArray(SymmetricBuffer buffer) noexcept : buffer_(std::move(buffer)) {}

  SymmetricBuffer buffer_;
};

}  // namespace unisono::inline abi3
