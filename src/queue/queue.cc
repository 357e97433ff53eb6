// Listing, running and completing requests. waiting.cc has the waits.
#include "queue/queue.hpp"

#include "core/errors.hpp"
#include "core/scope_exit.hpp"

namespace unisono::internal {

void Request::adopt(const Call& given, const Lists& given_lists) {
  call = given;
  refusal = caught([&] {
    if (given.refusal != nullptr) throw Error(*given.refusal);
    lists.adopt(call, given_lists);
    targets.assign(given.targets.begin(), given.targets.end());
    call.targets = targets;
    call.label = label = given.label;
    dimensions.assign(given.dimensions.begin(), given.dimensions.end());
    call.dimensions = dimensions;
  });
  call.refusal = refusal ? &*refusal : nullptr;
}

void Request::complete(std::optional<Error> outcome) { queue.complete(*this, std::move(outcome)); }

Queue::Queue(Runner& runner, Options options)
    : runner_(&runner), rank_(runner.backend().rank()), options_(std::move(options)) {
  options_.keep_waiting = nullptr;
}

Queue& Queue::open(Runner& runner, const Options& options) {
  const std::shared_ptr<Queue> queue(new Queue(runner, options));
  return *(queue->self_ = queue);
}

// ---- Making and retiring requests.

Request& Queue::make(Request::Kind kind, std::string_view name) {
  using enum Request::Kind;
  if (kind == stream) has_used_streams_ = true;
  if (kind < transfers && !calls_.has_started())
    calls_.start("unisono-calls", [self = self_] { self->help_with_calls(); });
  if (kind == transfers && !transfers_.has_started()) {
    watch_exit();
    transfers_.start("unisono-mail", [self = self_] { self->help_with_transfers(); });
  }

  const std::scoped_lock lock(mutex_);
  if (spare_.empty()) spare_.push_back(std::make_unique<Request>(*this));
  Request& request = *spare_.back().release();
  spare_.pop_back();
  ++requests_in_use_;
  unfinished_.add(1);
  request.kind = kind;
  request.name = name;
  request.source = -1;
  request.only_receives = request.is_standing = false;
  request.has_started = request.is_observed = request.is_dropped = false;
  // Relaxed: no other thread has the request yet, and any will get it by way of a lock.
  request.futures.store(1, std::memory_order_relaxed);
  request.polls.store(0, std::memory_order_relaxed);
  request.is_done.store(false, std::memory_order_relaxed);
  return request;
}

void Queue::drop(Request& request) {
  Lock lock(mutex_);
  request.is_dropped = true;
  retire(request, std::move(lock));
}

// Does nothing while the request is still needed. An error that nobody has seen by then has no
// Future left to report it, and so fails the communicator.
void Queue::retire(Request& request, Lock lock) {
  constexpr size_t kMostSpare = 64;
  if (!request.is_dropped || !request.is_done || request.is_listed) return;
  std::unique_ptr<Request> owned(&request);
  if (request.error) [[unlikely]] {
    const Error error = *std::exchange(request.error, std::nullopt);
    // A receive that was left over at the end is no fault.
    const bool is_left_over = request.only_receives && (request.is_standing || cancels_receives_) &&
                              (error.code() == Code::peer_lost || error.code() == Code::aborted);
    if (!request.is_observed && !is_left_over) {
      lock.unlock();
      with_backend([&](Backend& backend) {
        backend.health().fail(
            {error.code(),
             fmt::format("{} (in an async call whose Future was dropped)", error.what()),
             {error.ranks().begin(), error.ranks().end()}});
      });
      lock.lock();
    }
  }
  if (spare_.size() < kMostSpare) spare_.push_back(std::move(owned));
  const auto last_owner = --requests_in_use_ == 0 && is_closed_ ? std::move(self_) : nullptr;
  lock.unlock();
}

// ---- Running them.

void Queue::push(Request& request) {
  if (is_in_task()) return complete(request, execute(request));
  Lock lock(mutex_);
  request.ticket = issued_++;
  request.is_listed = true;
  request.next = nullptr;
  const bool is_first = first_ == nullptr;
  last_ = (is_first ? first_ : last_->next) = &request;
  // Release: pairs with the load in run_next().
  if (is_first) unstarted_ticket_.store(request.ticket, std::memory_order_release);
  lock.unlock();
  is_first ? calls_.tell_afresh() : calls_.tell();
}

// Runs the first request, if its turn has come. Of the threads that try, one wins.
bool Queue::run_next() {
  uint64_t ticket = unstarted_ticket_;
  if (ticket != finished_ || !unstarted_ticket_.compare_exchange_strong(ticket, kNoTicket))
    return false;
  // Only the holder of the turn replaces `first_` while it is set, or touches `has_started`.
  Request& request = *first_;
  calls_.excuse();
  const bool has_run_ahead = std::exchange(request.has_started, true);
  std::optional<Error> error = has_run_ahead ? std::nullopt : execute(request);

  Lock lock(mutex_);
  request.is_listed = false;
  first_ = request.next;
  if (first_ != nullptr) unstarted_ticket_ = first_->ticket;
  // An error that nobody will see must fail the communicator before the next call starts.
  has_run_ahead ? retire(request, std::move(lock))
                : finish(request, std::move(error), std::move(lock));
  pass_turn(ticket);
  return true;
}

// For a task that waits for a later request: runs the next one now. It keeps its place in the list,
// so that its turn is passed on in due course.
bool Queue::run_ahead() {
  Request* request = (std::scoped_lock(mutex_), first_);
  while (request != nullptr && request->has_started)
    request = (std::scoped_lock(mutex_), request->next);
  if (request == nullptr) return false;
  request->has_started = true;
  complete(*request, execute(*request));
  return true;
}

std::optional<Error> Queue::execute(Request& request) {
  Call& call = request.call;
  if (request.kind == Request::Kind::planned) {
    return caught([&] {
      runner_->run_by_plan(call.collective, call.in.whole, call.out.whole, call.op, call.root,
                           call.timeout);
    });
  }
  ++task_depth_;
  const ScopeExit afterwards([&] { request.custom.reset(), --task_depth_; });
  return caught(
      [&] { request.kind == Request::Kind::task ? run_task(request.task) : runner_->run(call); });
}

// The task is destroyed as a part of itself, since it may hold the last owner of the communicator.
void Queue::run_task(std::function<void()>& task) {
  const std::thread::id outer = task_thread_.exchange(std::this_thread::get_id());
  const ScopeExit afterwards([&] { task_thread_ = outer; });
  std::exchange(task, nullptr)();
}

void Queue::run_in_turn(std::function<void()> task) {
  const std::shared_ptr<Queue> alive = self_;
  const std::optional<Error> error = caught([&] {
    const Turn turn(*this);
    run_task(task);
  });
  unlist_if_closed();
  if (error) throw Error(*error);
}

// A task that has closed the queue has run all later requests ahead, and no helper is left to pass
// their turns.
void Queue::unlist_if_closed() {
  while (is_closed_ && run_next()) continue;
}

void Queue::announce_turn() {
  bell_.ring();
  calls_.tell();
}

// Both helpers look under the lock. So whoever brings work after a look sees that it is over.
void Queue::help_with_calls() {
  if (const std::scoped_lock lock(mutex_); unstarted_ticket_ != finished_) return;
  const auto show = [&](bool is_on_helper) {
    with_backend([&](Backend& backend) {
      if (Activity* activity = backend.health().activity()) activity->is_on_helper = is_on_helper;
    });
  };
  show(true);
  while (run_next()) continue;
  show(false);
}

// ---- Transfers.

bool Queue::watch_transfers(Request& request) {
  Lock lock(mutex_);
  const bool is_first = unfinished_transfers_.get() == 0;
  const bool defers = is_first && request.receive && deferred_ == nullptr;
  // Release: pairs with the loads in post_deferred().
  if (defers) deferred_.store(&request, std::memory_order_release);
  unfinished_transfers_.add(1);
  unfinished_receives_.add(request.only_receives ? 1 : 0);
  lock.unlock();
  is_first ? transfers_.tell_afresh() : transfers_.tell();
  return defers;
}

void Queue::post_deferred(const Request* awaited) {
  const std::scoped_lock lock(deferred_mutex_);
  Request* const request = deferred_;
  if (request == nullptr) return;
  Transfers& transfers = runner_->backend().transfers();
  const Transfer receive = request->receive.value();
  bool is_done = false;
  std::optional<Error> error = caught([&] {
    is_done = request == awaited && transfers.complete_at_once(receive);
    if (!is_done) transfers.post({&receive, 1}, request->call.timeout, *request);
  });
  // Release: whoever sees this posts after the receive.
  deferred_.store(nullptr, std::memory_order_release);
  if (is_done || error) complete(*request, std::move(error));
}

void Queue::help_with_transfers() {
  if (const std::scoped_lock lock(mutex_); unfinished_transfers_.get() == 0) return;
  WaitTimer::is_background = true;
  const auto is_attended = [&] {
    post_deferred();
    return unfinished_transfers_.get() == 0 || drivers_ != 0;
  };
  with_backend([&](Backend& backend) { backend.transfers().progress(is_attended, [] {}); });
}

// ---- Completing them.

void Queue::complete(Request& request, std::optional<Error> error) {
  finish(request, std::move(error), Lock(mutex_));
}

void Queue::finish(Request& request, std::optional<Error> error, Lock lock) {
  if (error) request.error = std::move(error);
  // Release: pairs with the loads in is_ready() and wait().
  request.is_done.store(true, std::memory_order_release);
  for (Callback& callback : request.callbacks) call_back(std::move(callback), request.error);
  request.callbacks.clear();
  unfinished_.subtract(1);
  unfinished_transfers_.subtract(request.kind == Request::Kind::transfers ? 1 : 0);
  unfinished_receives_.subtract(request.only_receives ? 1 : 0);
  bell_.ring();
  retire(request, std::move(lock));
}

void Queue::on_done(Request& request, Callback callback) {
  callbacks_.start();
  const std::scoped_lock lock(mutex_);
  request.is_done ? call_back(std::move(callback), request.error)
                  : request.callbacks.push_back(std::move(callback));
  ++unfinished_callbacks_;
  request.is_observed = true;
}

// Under the lock.
void Queue::call_back(Callback callback, std::optional<Error> error) {
  callbacks_.post([self = self_, callback = std::move(callback), error = std::move(error)] {
    if (const auto thrown = caught([&] { callback(error ? &*error : nullptr); })) {
      self->with_backend([&](Backend& backend) {
        backend.health().fail(
            {Code::aborted,
             fmt::format("a callback on rank {} threw: {}", self->rank_, thrown->what()),
             {self->rank_}});
      });
    }
    --self->unfinished_callbacks_;
  });
}

void Queue::with_backend(FunctionRef<void(Backend&)> use) {
  ++backend_users_;
  const ScopeExit afterwards([&] { --backend_users_; });
  if (!is_closed_) use(runner_->backend());
}

}  // namespace unisono::internal
