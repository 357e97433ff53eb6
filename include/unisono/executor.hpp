#pragma once

#include <chrono>
#include <optional>

namespace unisono {

namespace internal {
struct Access;
struct AsyncTag {};
}  // namespace internal

/// Where a call runs. The default blocks on the calling thread and throws its error.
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

  bool async_ = false;
  std::optional<std::chrono::milliseconds> timeout_;
};

/// Returns at once. The call runs on a library thread and reports through its Future; its buffers
/// must stay alive and untouched until then.
inline constexpr Executor async{internal::AsyncTag{}};

/// The blocking executor, with `timeout` in place of Options::timeout.
constexpr Executor with_timeout(std::chrono::milliseconds timeout) noexcept {
  return Executor().with_timeout(timeout);
}

}  // namespace unisono
