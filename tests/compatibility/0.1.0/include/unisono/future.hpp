#pragma once

#include <functional>
#include <memory>

#include <unisono/error.hpp>
#include <unisono/export.h>

namespace unisono {

namespace internal {
struct Access;
class Outcome;
}  // namespace internal

/// The outcome of a call. Copies share it, and all methods are thread-safe. A blocking call returns
/// one that is already complete.
///
/// Dropping a Future neither waits nor cancels. An error that nobody observed, through wait(),
/// source() or on_done(), fails the communicator when the last copy goes.
class UNISONO_API Future {
 public:
  /// Already complete.
  Future() noexcept = default;

  /// Whether the call has ended, well or badly.
  bool ready() const;

  /// Waits until the call has ended, which its time-out bounds, and throws its error if any.
  void wait() const;

  /// Waits like wait(). For a `recv`, returns the rank that sent; for any other call, -1.
  int source() const;

  /// Runs `callback` once the call has ended, with its error or null. Callbacks of one communicator
  /// run one at a time on a library thread, and may make further calls. One that throws aborts the
  /// communicator.
  void on_done(std::function<void(const Error*)> callback) const;

 private:
  friend struct internal::Access;

  std::shared_ptr<internal::Outcome> outcome_;
  int source_ = -1;
};

}  // namespace unisono
