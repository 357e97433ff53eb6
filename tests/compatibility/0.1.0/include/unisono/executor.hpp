#pragma once

#include <chrono>
#include <optional>

namespace unisono {

namespace internal {
struct Access;
struct AsyncTag {};
}  // namespace internal

/// Where a call runs. The default blocks on the calling thread and throws its error. A plain
/// value, which threads may share.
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

 private:
  friend struct internal::Access;
  friend constexpr Executor on(void* stream) noexcept;

  bool async_ = false;
  bool on_stream_ = false;
  void* stream_ = nullptr;
  std::optional<std::chrono::milliseconds> timeout_;
};

/// Returns at once. The call runs on a library thread and reports through its Future; its buffers
/// must stay alive and untouched until then.
inline constexpr Executor async{internal::AsyncTag{}};

/// Enqueues on `stream`, a cudaStream_t or CUstream of the rank's device, and means that buffers
/// are device memory. It needs a GPU backend. The call throws its own errors, and its Future
/// completes when the stream has passed it. Any error fails the communicator. See docs/gpu.md.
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

}  // namespace unisono
