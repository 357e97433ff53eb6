#pragma once

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

namespace unisono::internal {
struct Access;
struct AsyncTag {};
}  // namespace unisono::internal

namespace unisono::inline abi3 {

/// As a time-out: none. It is for a call that may rightly stay pending for the whole job, such as a
/// receive of a stop signal. The loss of a rank still ends the call, and destroying the
/// communicator cancels such a receive.
inline constexpr std::chrono::milliseconds no_timeout = std::chrono::milliseconds::max();

/// Says where a call runs. With the default executor, a call blocks the calling thread and throws
/// its error. An Executor is a plain value, which threads may share.
class Executor {
 public:
  constexpr Executor() noexcept = default;
  constexpr explicit Executor(internal::AsyncTag /*tag*/) noexcept : async_(true) {}

  /// The same executor, with `timeout` in place of Options::timeout.
  constexpr Executor with_timeout(std::chrono::milliseconds timeout) const noexcept {
    Executor result = *this;
    result.timeout_ = timeout;
    return result;
  }

  /// The same executor, with a label that says which collective of the program a call is. Ranks
  /// that pass different labels get a `mismatch`, even if their calls are otherwise alike. The
  /// empty label is the same as none. The executor only refers to `label`, which must be alive
  /// whenever a call is made with the executor. An async call then keeps a copy. A send or receive
  /// has a tag instead, and is `invalid_argument` with a label.
  constexpr Executor with_label(std::string_view label) const noexcept {
    Executor result = *this;
    result.label_ = label;
    return result;
  }

  /// The same executor, with the dimensions of the array that a reduction or a broadcast takes.
  /// Ranks whose arrays each have several dimensions longer than 1 get a `mismatch` unless those
  /// are the same. A flat array goes with any. Other calls, and those on a stream, ignore this.
  /// `dimensions` must be alive as a label must.
  constexpr Executor with_shape(std::span<const std::int64_t> dimensions) const noexcept {
    Executor result = *this;
    result.dimensions_ = dimensions;
    return result;
  }

  /// The stream that was passed to on(). Empty for an executor that runs on the host.
  constexpr std::optional<void*> stream() const noexcept {
    return on_stream_ ? std::optional(stream_) : std::nullopt;
  }

 private:
  friend struct internal::Access;
  friend constexpr Executor on(void* stream) noexcept;

  bool async_ = false;
  bool on_stream_ = false;
  void* stream_ = nullptr;
  std::optional<std::chrono::milliseconds> timeout_;
  std::string_view label_;
  std::span<const std::int64_t> dimensions_;
};

/// With this executor a call returns at once, and reports through its Future. It runs on the thread
/// that waits for it, or else on one of the library's. The call's buffers must stay alive and
/// untouched until the Future is ready.
inline constexpr Executor async{internal::AsyncTag{}};

/// With this executor a call is enqueued on `stream`, a cudaStream_t or CUstream of the rank's
/// device, and its buffers are device memory. Needs a GPU backend. An error found while enqueuing
/// is thrown, and the Future completes when the stream has passed the call. Any error fails the
/// communicator. See docs/gpu.md.
constexpr Executor on(void* stream) noexcept {
  Executor result;
  result.on_stream_ = true;
  result.stream_ = stream;
  return result;
}

/// The blocking executor, with `timeout` in place of Options::timeout.
constexpr Executor with_timeout(std::chrono::milliseconds timeout) noexcept {
  return Executor().with_timeout(timeout);
}

/// The blocking executor, with a label.
constexpr Executor with_label(std::string_view label) noexcept {
  return Executor().with_label(label);
}

}  // namespace unisono::inline abi3
