// Waiting for a turn, for one request, and for all of them as the rank leaves.
#include <cstdlib>

#include "core/backoff.hpp"
#include "core/errors.hpp"
#include "core/scope_exit.hpp"
#include "queue/queue.hpp"

namespace unisono::internal {
namespace {

std::atomic<bool> is_exiting{false};

}  // namespace

// An interrupt fails the communicator, which ends the calls.
void Queue::poll_interrupt() {
  if (is_interrupted(options_))
    with_backend([&](Backend& backend) { backend.health().fail(interruption(rank_)); });
}

// This needs no time-out, since each collective has its own. A task's length is the user's affair.
void Queue::work_until(FunctionRef<bool()> is_over) {
  while (!is_over()) {
    if (is_in_task() ? run_ahead() : run_next()) continue;
    await(
        bell_, [&] { return is_over() || unstarted_ticket_ == finished_; },
        [&] { poll_interrupt(); });
  }
}

void Queue::await_turn(uint64_t ticket) {
  if (ticket != kNoTicket) work_until([&] { return finished_ == ticket; });
}

bool Queue::is_ready(Request& request) {
  // A caller who keeps asking is not about to wait.
  constexpr int kPollsBeforeHurrying = 8;
  if (request.is_done) return true;
  if (request.kind == Request::Kind::stream) {
    with_backend([](Backend& backend) { backend.streams()->poll(); });
  } else if (++request.polls == kPollsBeforeHurrying) {
    (request.kind == Request::Kind::transfers ? transfers_ : calls_).hurry();
  }
  return request.is_done;
}

void Queue::wait(Request& request, Millis timeout) {
  if (request.kind < Request::Kind::transfers && (timeout == no_timeout || is_in_task())) {
    work_until([&] { return request.is_done.load(); });
    unlist_if_closed();
  } else if (!request.is_done && request.kind == Request::Kind::transfers) {
    drive_transfers(request, timeout);
  } else if (!request.is_done) {
    watch(request, timeout);
  }
  if (!request.error) return;
  const std::scoped_lock lock(mutex_);
  request.is_observed = true;
  throw Error(*request.error);
}

// Throws if the wait's own time-out has passed, and warns of one that has no other.
void Queue::check_wait(SupervisedWait& wait, Request& request) {
  const auto describe = [&] {
    Absence absence{std::string(request.name), {}, "the call is pending"};
    with_backend([&](Backend& backend) {
      if (request.kind == Request::Kind::stream) return;
      absence.ranks = request.kind == Request::Kind::transfers
                          ? backend.transfers().awaited_by(&request)
                          : backend.health().late_ranks();
    });
    if (absence.ranks.empty())
      absence.other = request.kind == Request::Kind::stream ? "its stream" : "its data";
    return request.is_done ? Absence() : absence;
  };
  if (!request.is_standing) wait.skip_warning();
  if (const std::optional<Error> late = wait.check_deadline(describe)) throw Error(*late);
}

void Queue::drive_transfers(Request& request, Millis timeout) {
  if (deferred_ != nullptr) with_backend([&](Backend& /*open*/) { post_deferred(&request); });
  if (request.is_done) return;
  ++drivers_;
  transfers_.excuse();
  const ScopeExit afterwards([&] {
    if (--drivers_ == 0 && unfinished_transfers_.get() != 0) transfers_.tell();
  });
  ++request.waiters;
  const ScopeExit unwatched([&] { --request.waiters; });
  // Most transfers end before the first sleep, and need no clock.
  std::optional<SupervisedWait> wait;
  std::optional<Error> late;
  const auto before_sleep = [&] {
    if (!wait) wait.emplace(rank_, timeout, options_);
    late = caught([&] { check_wait(*wait, request); });
  };
  with_backend([&](Backend& backend) {
    backend.transfers().progress([&] { return request.is_done || late; }, before_sleep);
  });
  if (late && !request.is_done) throw Error(*late);
  await(bell_, [&] { return request.is_done.load(); }, [] {});
}

// For a call on a stream, or a wait that may end before the call does, and so cannot run it.
void Queue::watch(Request& request, Millis timeout) {
  // A GPU does not signal that a stream has passed a call, so poll, as cudaStreamSynchronize does.
  // After this long, the delay of waiting for the watchdog thread's next poll is negligible.
  constexpr Millis kTimeToPoll{20};
  SupervisedWait wait(rank_, timeout, options_);
  if (request.kind == Request::Kind::stream) {
    for (const Deadline polling(std::min(kTimeToPoll, timeout));
         !is_ready(request) && !polling.expired();)
      std::this_thread::yield();
  } else {
    calls_.hurry();
  }
  await(
      bell_, [&] { return is_ready(request); },
      [&] {
        poll_interrupt();
        check_wait(wait, request);
      });
}

// ---- Leaving.

void Queue::watch_exit() {
  // Exit handlers run in reverse, so this one runs before a static Communicator is destroyed.
  std::ignore = std::atexit([] { is_exiting = true; });
}

// A pending receive may never be matched. The other ranks must not wait for this one meanwhile, and
// neither must the end of the process.
void Queue::await_requests() {
  constexpr Millis kAnnounceAfter{100};
  constexpr Millis kTimeAtExit{1000};
  // A task may destroy its own communicator.
  const auto others = [&] { return unfinished_.get() - (is_in_task() ? task_depth_ : 0); };
  Backend& backend = runner_->backend();
  post_deferred();
  Deadline only_receives(kAnnounceAfter);
  for (Backoff backoff; others() != 0;) {
    if (is_in_task() ? run_ahead() : run_next()) continue;
    backoff.pause();
    poll_interrupt();
    if (others() != unfinished_receives_.get()) only_receives.restart();
    if (!only_receives.expired()) continue;
    cancels_receives_ = is_exiting && only_receives.elapsed() >= kTimeAtExit;
    backend.transfers().cancel_receives(
        {Code::aborted, fmt::format("recv: rank {} destroyed its communicator", rank_), {rank_}},
        !cancels_receives_);
    // A callback may still make calls of any kind.
    if (unfinished_callbacks_ == 0 && others() == unfinished_receives_.get())
      backend.health().announce_closing();
  }
}

// A callback may start more calls, which may have callbacks too, so this repeats until no new one
// has run.
void Queue::drain() {
  for (std::optional<uint64_t> before, now; !now || now != before;) {
    await_requests();
    if (Streams* streams = has_used_streams_ ? runner_->backend().streams() : nullptr)
      streams->drain();
    before = std::exchange(now, callbacks_.drain());
  }
}

void Queue::close() {
  calls_.stop();
  transfers_.stop();
  Lock lock(mutex_);
  is_closed_ = true;
  const std::shared_ptr<Queue> alive = self_;
  if (requests_in_use_ == 0) self_.reset();
  lock.unlock();
  // Each is about to see that its request has ended.
  for (Backoff backoff; backend_users_ != 0;) backoff.pause();
}

}  // namespace unisono::internal
