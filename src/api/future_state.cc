// Completion, waiting and callbacks of futures, and the public methods of Future.
#include "api/future_state.hpp"

#include <thread>

#include <fmt/format.h>

#include <unisono/executor.hpp>
#include <unisono/future.hpp>

#include "core/activity.hpp"
#include "core/errors.hpp"
#include "core/scope_exit.hpp"
#include "core/wait.hpp"

namespace unisono {
namespace internal {

void FutureContext::fail(const Error& error) {
  const std::scoped_lock lock(mutex_);
  if (backend_ != nullptr) backend_->health().fail(error);
}

void FutureContext::poll_interrupt() {
  if (!is_interrupted(options_)) return;
  const std::scoped_lock lock(mutex_);
  if (backend_ != nullptr) backend_->health().fail(interruption(backend_->rank()));
}

void FutureContext::poll_streams() {
  const std::scoped_lock lock(polling_mutex_);
  if (backend_ != nullptr) backend_->streams()->poll();
}

void FutureContext::count_wait(Clock::duration waited) {
  const std::scoped_lock lock(polling_mutex_);
  if (Activity* activity = backend_ != nullptr ? backend_->health().activity() : nullptr)
    activity->waited_nanos += waited.count();
}

std::vector<int> FutureContext::late_ranks(const Completion* batch) {
  const std::scoped_lock lock(polling_mutex_);
  if (backend_ == nullptr) return {};
  return batch != nullptr ? backend_->transfers().awaited_by(batch)
                          : backend_->health().late_ranks();
}

void FutureContext::abort_for(const Error& thrown) {
  const std::scoped_lock lock(mutex_);
  if (backend_ == nullptr) return;
  const int rank = backend_->rank();
  backend_->health().fail(
      {Code::aborted, fmt::format("a callback on rank {} threw: {}", rank, thrown.what()), {rank}});
}

void FutureContext::close() {
  const std::scoped_lock polling(polling_mutex_);
  const std::scoped_lock lock(mutex_);
  backend_ = nullptr;
}

void FutureContext::call_back(Callback callback, std::optional<Error> error) {
  callbacks_.post([context = shared_from_this(), callback = std::move(callback), error] {
    if (auto thrown = caught([&] { callback(error ? &*error : nullptr); }))
      context->abort_for(*thrown);
    --context->unfinished_callbacks;
  });
}

void FutureState::resolve(std::optional<Error> error, int source) {
  std::unique_lock lock(mutex_);
  error_ = std::move(error);
  source_ = source;
  if (traits_.only_receives) --context_->unresolved_receives;
  --context_->unresolved;
  done_ = true;
  bell_.ring();
  for (Callback& callback : callbacks_) context_->call_back(std::move(callback), error_);
  callbacks_.clear();
  report_if_unobserved(std::move(lock));
}

void FutureState::on_last_future_dropped() noexcept {
  if (context_->guard().inherited()) return;
  std::unique_lock lock(mutex_);
  is_dropped_ = true;
  caught([&] { report_if_unobserved(std::move(lock)); });
}

void FutureState::report_if_unobserved(std::unique_lock<std::mutex> lock) {
  if (!is_dropped_ || observed_ || !error_) return;
  // A receive that was left over at the end is no fault.
  if (traits_.only_receives && (traits_.is_standing || context_->cancels_receives) &&
      (error_->code() == Code::peer_lost || error_->code() == Code::aborted))
    return;
  const Error error = *error_;
  lock.unlock();
  context_->fail({error.code(),
                  fmt::format("{} (in an async call whose Future was dropped)", error.what()),
                  {error.ranks().begin(), error.ranks().end()}});
}

bool FutureState::ready() const {
  context_->guard().throw_if_inherited();
  if (traits_.is_on_stream && !done_) context_->poll_streams();
  return done_;
}

Absence FutureState::absence() const {
  Absence absence{std::string(traits_.name), {}, "the call is pending"};
  if (!traits_.is_on_stream) absence.ranks = context_->late_ranks(traits_.batch);
  if (absence.ranks.empty()) absence.other = traits_.is_on_stream ? "its stream" : "its data";
  return done_ ? Absence() : absence;
}

void FutureState::wait_until_done(Millis timeout) {
  ++waiters_;
  // The wait of a collective is counted by the thread that runs it.
  const ScopeExit afterwards([&, start = Clock::now()] {
    --waiters_;
    if (traits_.batch != nullptr) context_->count_wait(Clock::now() - start);
  });
  SupervisedWait wait(context_->rank(), timeout, context_->options());
  if (!traits_.is_standing) wait.skip_warning();
  // A GPU does not signal that a stream has passed a call, so poll, as cudaStreamSynchronize does.
  // After this long, the delay of waiting for the watchdog thread's next poll is negligible.
  constexpr Millis kTimeToPoll{20};
  if (traits_.is_on_stream) {
    for (const Deadline polling(std::min(kTimeToPoll, timeout)); !ready() && !polling.expired();)
      std::this_thread::yield();
  }
  // An interrupt fails the communicator, which ends the call.
  await(
      bell_, [&] { return ready(); },
      [&] {
        context_->poll_interrupt();
        if (const auto late = wait.check_deadline([&] { return absence(); })) throw Error(*late);
      });
}

int FutureState::wait(Millis timeout) {
  if (!ready()) wait_until_done(timeout);
  if (!error_) return source_;
  const std::scoped_lock lock(mutex_);
  observed_ = true;
  throw Error(*error_);
}

void FutureState::on_done(Callback callback) {
  context_->guard().throw_if_inherited();
  context_->callbacks().start();
  const std::scoped_lock lock(mutex_);
  ++context_->unfinished_callbacks;
  if (done_) {
    context_->call_back(std::move(callback), error_);
  } else {
    callbacks_.push_back(std::move(callback));
  }
  observed_ = true;
}

std::shared_ptr<FutureState> future_handle(std::shared_ptr<FutureState> state) {
  FutureState* const pointer = state.get();
  return {pointer,
          [state = std::move(state)](FutureState* /*same*/) { state->on_last_future_dropped(); }};
}

}  // namespace internal

bool Future::ready() const { return !state_ || state_->ready(); }

void Future::wait() const { source(); }

void Future::wait_for(std::chrono::milliseconds timeout) const {
  if (timeout.count() < 0)
    internal::reject("wait_for: the time-out is {} ms, and must not be negative", timeout.count());
  if (state_) state_->wait(timeout);
}

int Future::source() const { return state_ ? state_->wait(no_timeout) : source_; }

void Future::on_done(std::function<void(const Error*)> callback) const {
  if (!callback) throw Error(Code::invalid_argument, "on_done: the callback is empty");
  if (state_) return state_->on_done(std::move(callback));
  // A blocking call's Future has no state, so that the call need not allocate. Its callbacks
  // therefore run on one thread that the whole process shares.
  struct Shared {
    std::shared_ptr<internal::FutureContext> context =
        std::make_shared<internal::FutureContext>(nullptr, Options());
  };
  internal::per_process<Shared>().context->call_back(std::move(callback), std::nullopt);
}

}  // namespace unisono
