// The shared state behind a Future, and its link to the communicator.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "core/backend.hpp"
#include "core/wait.hpp"
#include "os/process.hpp"
#include "os/serial_thread.hpp"

namespace unisono::internal {

using Callback = std::function<void(const Error*)>;

// The part of a communicator that its futures use. Futures may outlive the communicator, so they
// share ownership of this. Thread-safe.
class FutureContext : public std::enable_shared_from_this<FutureContext> {
 public:
  FutureContext(Backend* backend, Options options)
      : backend_(backend),
        rank_(backend != nullptr ? backend->rank() : 0),
        options_(std::move(options)) {
    options_.keep_waiting = nullptr;
  }

  const ForkGuard& guard() const { return guard_; }
  SerialThread& callbacks() { return callbacks_; }

  int rank() const { return rank_; }
  const Options& options() const { return options_; }

  // These five do nothing if the backend is null, as it is after close().
  void fail(const Error& error);
  void poll_interrupt();
  void poll_streams();
  void count_wait(Clock::duration waited);
  // The ranks that `batch` waits for or, if that is null, that the latest collective waits for.
  std::vector<int> late_ranks(const Completion* batch);

  // Detaches from the backend, which is about to be destroyed.
  void close();

  // Queues `callback` for a library thread.
  void call_back(Callback callback, std::optional<Error> error);

  // How many async calls have not ended.
  std::atomic<size_t> unresolved{0};
  // How many of those only receive, and how many callbacks have not returned.
  std::atomic<size_t> unresolved_receives{0};
  std::atomic<size_t> unfinished_callbacks{0};
  std::atomic<bool> cancels_receives{false};

 private:
  void abort_for(const Error& thrown);

  ForkGuard guard_;
  // `backend_` is written with both mutexes held. Polling has a mutex of its own because it may
  // complete a call, which may call fail(), which takes `mutex_`.
  std::mutex polling_mutex_;
  std::mutex mutex_;
  Backend* backend_;
  int rank_;
  Options options_;
  SerialThread callbacks_{"unisono-notify"};
};

// What a Future knows of its call.
struct CallTraits {
  std::string_view name;
  // Identifies a batch of sends and receives on the host. It dangles once the call has ended.
  const Completion* batch = nullptr;
  bool is_on_stream = false;
  bool only_receives = false;
  // Transfers with no time-out give no warning of their own, and may be left over at the end.
  bool is_standing = false;
};

// Thread-safe.
class FutureState {
 public:
  FutureState(std::shared_ptr<FutureContext> context, CallTraits traits)
      : context_(std::move(context)), traits_(traits) {
    ++context_->unresolved;
    if (traits_.only_receives) ++context_->unresolved_receives;
  }

  void set_batch(const Completion* batch) { traits_.batch = batch; }
  void resolve(std::optional<Error> error, int source = -1);

  // If the call fails and no one has seen the error, there is now no Future to report it, so the
  // error fails the communicator.
  void on_last_future_dropped() noexcept;

  bool ready() const;
  bool is_awaited() const { return waiters_ != 0; }

  // Waits for the call. Returns the sender of a receive, or throws the call's error.
  int wait(Millis timeout);

  void on_done(Callback callback);

 private:
  void wait_until_done(Millis timeout);
  Absence absence() const;
  void report_if_unobserved(std::unique_lock<std::mutex> lock);

  std::shared_ptr<FutureContext> context_;
  CallTraits traits_;
  std::mutex mutex_;
  std::vector<Callback> callbacks_;
  bool observed_ = false;
  bool is_dropped_ = false;
  std::optional<Error> error_;  // `error_` and `source_` never change once `done_` is set
  int source_ = -1;
  std::atomic<bool> done_{false};
  std::atomic<int> waiters_{0};
  Doorbell bell_;
};

// Returns the pointer for a Future to hold. Destroying its last copy calls
// on_last_future_dropped().
std::shared_ptr<FutureState> future_handle(std::shared_ptr<FutureState> state);

}  // namespace unisono::internal
