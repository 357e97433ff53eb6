#pragma once

#include <chrono>
#include <functional>
#include <utility>

#include <unisono/error.hpp>
#include <unisono/export.h>

namespace unisono::internal {
struct Access;
struct Request;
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
  Future(const Future& other) noexcept : request_(other.request_), source_(other.source_) {
    if (request_ != nullptr) hold();
  }
  Future(Future&& other) noexcept
      : request_(std::exchange(other.request_, nullptr)), source_(other.source_) {}
  Future& operator=(Future other) noexcept {
    std::swap(request_, other.request_);
    source_ = other.source_;
    return *this;
  }
  ~Future() {
    if (request_ != nullptr) let_go();
  }

  /// Whether the call has ended, with or without an error.
  bool ready() const;

  /// Waits until the call has ended, and throws its error if any. The call's time-out bounds the
  /// wait. If the call has not started, the waiting thread runs it, and any that come before it.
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

  void hold() const noexcept;
  void let_go() const noexcept;

  internal::Request* request_ = nullptr;
  int source_ = -1;
};

}  // namespace unisono::inline abi3
