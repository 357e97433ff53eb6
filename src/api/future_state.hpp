// The state behind a Future.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/backend.hpp"
#include "core/doorbell.hpp"
#include "os/process.hpp"
#include "os/serial_thread.hpp"

namespace unisono::internal {

using Callback = std::function<void(const Error*)>;

// What futures need of their communicator, which they may outlive. Thread-safe.
class FutureContext : public std::enable_shared_from_this<FutureContext> {
 public:
  FutureContext(Backend* backend, Options options)
      : backend_(backend), options_(std::move(options)) {}

  const ForkGuard& guard() const { return guard_; }
  SerialThread& callbacks() { return callbacks_; }

  // These three do nothing without a backend.
  void fail(const Error& error);
  void poll_interrupt();
  void poll_streams();

  // The backend is about to go.
  void close();

  // Queues `callback` for a library thread.
  void call_back(Callback callback, std::optional<Error> error);

  // How many async calls have not ended.
  std::atomic<size_t> unresolved{0};

 private:
  void abort_for(const Error& thrown);

  ForkGuard guard_;
  // `backend_` changes under both. Completing a call may fail the backend, so polling has its own.
  std::mutex polling_mutex_;
  std::mutex mutex_;
  Backend* backend_;
  Options options_;
  SerialThread callbacks_{"unisono-notify"};
};

// Thread-safe.
class FutureState {
 public:
  explicit FutureState(std::shared_ptr<FutureContext> context, bool on_stream = false)
      : context_(std::move(context)), on_stream_(on_stream) {
    ++context_->unresolved;
  }

  void resolve(std::optional<Error> error, int source = -1);

  // No Future is left.
  void on_last_future_dropped() noexcept;

  bool ready() const;

  // Returns the source, or throws the error.
  int wait();

  void on_done(Callback callback);

 private:
  void report_if_unobserved(std::unique_lock<std::mutex> lock);

  std::shared_ptr<FutureContext> context_;
  bool on_stream_;
  std::mutex mutex_;
  std::vector<Callback> callbacks_;
  bool observed_ = false;
  bool is_dropped_ = false;
  std::optional<Error> error_;  // these two never change once `done_` is set
  int source_ = -1;
  std::atomic<bool> done_{false};
  Doorbell bell_;
};

// The pointer for a Future to hold: when its last copy goes, it forsakes the state.
std::shared_ptr<FutureState> handle_on(std::shared_ptr<FutureState> state);

}  // namespace unisono::internal
