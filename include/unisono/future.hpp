#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include <unisono/error.hpp>
#include <unisono/export.h>

namespace unisono::internal {
struct Access;
class FutureState;
}  // namespace unisono::internal

namespace unisono::inline abi3 {

/// The outcome of a call. Copies share one state, and all methods are thread-safe. A blocking call
/// returns a Future that is already complete.
///
/// Dropping a Future neither waits nor cancels. An error that nobody observed, through wait(),
/// source() or on_done(), fails the communicator when the last copy is destroyed.
class UNISONO_API Future {
 public:
  /// Already complete.
  Future() noexcept = default;

  /// Whether the call has ended, with or without an error.
  bool ready() const;

  /// Waits until the call has ended, and throws its error if any. The call's time-out bounds the
  /// wait.
  void wait() const;

  /// Waits like wait(), but for at most `timeout`. If the call has not ended by then, this throws
  /// `timeout` and names the ranks that the call is waiting for. The call itself goes on, with its
  /// own time-out, so its buffers must stay alive. ready() tells the two time-outs apart. To
  /// name the ranks of a collective across hosts takes as long as Communicator::late_ranks().
  void wait_for(std::chrono::milliseconds timeout) const;

  /// Waits like wait(). For a `recv`, returns the rank that sent; for any other call, -1.
  int source() const;

  /// Runs `callback` once the call has ended, with the call's error or null. Callbacks of one
  /// communicator run one at a time on a library thread, and may make further calls. A callback
  /// that throws aborts the communicator.
  void on_done(std::function<void(const Error*)> callback) const;

 private:
  friend struct internal::Access;

  std::shared_ptr<internal::FutureState> state_;
  int source_ = -1;
};

}  // namespace unisono::inline abi3
