// The one order of a communicator's calls, and who runs them.
//
// Each collective or task takes a ticket, and runs when all earlier tickets have had their turn.
// Whoever waits does the work: a thread that waits for a Request, or for the Turn of a blocking
// call, runs the unstarted requests before it. A Helper runs what nobody waits for. Sends and
// receives take no ticket, and have a helper of their own, so no collective can hold them up.
#pragma once

#include <memory>
#include <mutex>

#include "core/activity.hpp"
#include "core/spin_lock.hpp"
#include "core/wait.hpp"
#include "os/cpu.hpp"
#include "os/process.hpp"
#include "os/serial_thread.hpp"
#include "queue/helper.hpp"
#include "queue/request.hpp"

namespace unisono::internal {

// Thread-safe. It lives until it has been closed, and the last Future has gone.
class Queue {
 public:
  // `runner` must live until close().
  static Queue& open(Runner& runner, const Options& options);
  // Waits for every request and callback.
  void drain();
  void close();

  const ForkGuard& guard() const { return guard_; }
  bool has_pending() const { return unfinished_.get() != 0; }

  // Holds the order for one blocking call. Within a task, that is so already.
  class Turn {
   public:
    [[gnu::always_inline]] explicit Turn(Queue& queue)
        : queue_(queue), ticket_(queue.is_in_task() ? kNoTicket : queue.issued_++) {
      if (queue.finished_ != ticket_) [[unlikely]] {
        queue.await_turn(ticket_);
      }
    }
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    [[gnu::always_inline]] ~Turn() {
      if (ticket_ != kNoTicket) queue_.pass_turn(ticket_);
    }

   private:
    Queue& queue_;
    uint64_t ticket_;
  };

  // A blocking call of `task`, which may close the queue.
  void run_in_turn(std::function<void()> task);

  // A pending request with one Future. The caller must push() it, or see that it is completed.
  Request& make(Request::Kind kind, std::string_view name);
  // Within a task, this runs the request at once.
  void push(Request& request);
  // Starts what has been pushed at once, since nobody will wait for it.
  void hurry() { calls_.hurry(); }
  // For a request whose transfers are about to be posted. If it has a `receive` and nothing else is
  // pending, this returns true and defers that, so that its waiter may take a small message
  // directly.
  bool watch_transfers(Request& request);
  // Must come before any transfer that could overtake that receive.
  void post_deferred() {
    if (deferred_ != nullptr) post_deferred(nullptr);
  }
  void complete(Request& request, std::optional<Error> error);

  // These implement Future.
  bool is_ready(Request& request);
  void wait(Request& request, Millis timeout);
  void on_done(Request& request, Callback callback);
  void drop(Request& request);

 private:
  using Lock = std::unique_lock<SpinLock>;
  static constexpr uint64_t kNoTicket = UINT64_MAX;

  Queue(Runner& runner, Options options);

  // Relaxed: a thread can only find its own id there if it has stored it itself.
  [[gnu::always_inline]] bool is_in_task() const {
    const std::thread::id holder = task_thread_.load(std::memory_order_relaxed);
    return holder != std::thread::id() && holder == std::this_thread::get_id();
  }

  [[gnu::always_inline]] void pass_turn(uint64_t ticket) {
    // Release: pairs with the loads of `finished_` by whoever has the next turn.
    finished_.store(ticket + 1, std::memory_order_release);
    // Ringing costs a fence, so it is skipped if no later ticket is seen. Relaxed is enough:
    // whoever has a ticket that this load misses looks again for far longer than the store can be
    // delayed.
    if (issued_.load(std::memory_order_relaxed) != ticket + 1) [[unlikely]] {
      announce_turn();
    }
  }

  void announce_turn();
  void await_turn(uint64_t ticket);
  void work_until(FunctionRef<bool()> is_over);
  bool run_next();
  bool run_ahead();
  void unlist_if_closed();
  void run_task(std::function<void()>& task);
  std::optional<Error> execute(Request& request);
  void finish(Request& request, std::optional<Error> error, Lock lock);
  void retire(Request& request, Lock lock);

  void help_with_calls();
  void help_with_transfers();
  void post_deferred(const Request* awaited);
  void drive_transfers(Request& request, Millis timeout);
  void watch(Request& request, Millis timeout);
  void check_wait(SupervisedWait& wait, Request& request);
  static void watch_exit();
  void await_requests();

  void call_back(Callback callback, std::optional<Error> error);
  // Calls `use`, unless the queue has been closed.
  void with_backend(FunctionRef<void(Backend&)> use);
  void poll_interrupt();

  alignas(kLinePair) std::atomic<uint64_t> issued_{0};
  std::atomic<uint64_t> finished_{0};
  std::atomic<std::thread::id> task_thread_;
  size_t task_depth_ = 0;  // of requests that the thread in a task is in the middle of
  Doorbell bell_;          // rings as a turn passes, and as a request ends

  ForkGuard guard_;
  Runner* runner_;
  int rank_;
  Options options_;

  SpinLock mutex_;
  std::shared_ptr<Queue> self_;
  Request* first_ = nullptr;  // the listed requests, by ticket
  Request* last_ = nullptr;
  std::atomic<uint64_t> unstarted_ticket_{kNoTicket};  // that of `first_`, until it is claimed
  std::vector<std::unique_ptr<Request>> spare_;
  size_t requests_in_use_ = 0;
  std::atomic<bool> is_closed_{false};

  SpinLock deferred_mutex_;
  std::atomic<Request*> deferred_{nullptr};  // cleared only once it has been posted

  Counter unfinished_{};  // these three are written under the lock
  Counter unfinished_transfers_{};
  Counter unfinished_receives_{};
  std::atomic<int> unfinished_callbacks_{0};
  std::atomic<int> drivers_{0};  // threads that wait on transfers, and so drive them all
  std::atomic<int> backend_users_{0};
  std::atomic<bool> cancels_receives_{false};
  std::atomic<bool> has_used_streams_{false};

  Helper calls_;
  Helper transfers_;
  SerialThread callbacks_{"unisono-notify"};
};

}  // namespace unisono::internal
