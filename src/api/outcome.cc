#include "api/outcome.hpp"

#include <thread>

#include <fmt/format.h>

#include <unisono/future.hpp>

#include "base/errors.hpp"
#include "base/patience.hpp"

namespace unisono {
namespace internal {

void Home::fail(const Error& error) {
  const std::scoped_lock lock(mutex_);
  if (backend_ != nullptr) backend_->fail(error);
}

void Home::poll_interrupt() {
  if (!is_interrupted(options_)) return;
  const std::scoped_lock lock(mutex_);
  if (backend_ != nullptr) backend_->fail(interruption(backend_->rank()));
}

void Home::poll_streams() {
  const std::scoped_lock lock(polling_mutex_);
  if (backend_ != nullptr) backend_->streams()->poll();
}

void Home::abort_for(const Error& thrown) {
  const std::scoped_lock lock(mutex_);
  if (backend_ == nullptr) return;
  const int rank = backend_->rank();
  backend_->fail(
      {Code::aborted, fmt::format("a callback on rank {} threw: {}", rank, thrown.what()), {rank}});
}

void Home::close() {
  const std::scoped_lock polling(polling_mutex_);
  const std::scoped_lock lock(mutex_);
  backend_ = nullptr;
}

void Home::call_back(Callback callback, std::optional<Error> error) {
  callbacks_.post([home = shared_from_this(), callback = std::move(callback), error] {
    if (auto thrown = caught([&] { callback(error ? &*error : nullptr); }))
      home->abort_for(*thrown);
  });
}

void Outcome::resolve(std::optional<Error> error, int source) {
  std::unique_lock lock(mutex_);
  error_ = std::move(error);
  source_ = source;
  --home_->unresolved;
  done_ = true;
  bell_.ring();
  for (Callback& callback : callbacks_) home_->call_back(std::move(callback), error_);
  callbacks_.clear();
  report_if_unobserved(std::move(lock));
}

void Outcome::forsake() noexcept {
  if (home_->guard().inherited()) return;
  std::unique_lock lock(mutex_);
  forsaken_ = true;
  caught([&] { report_if_unobserved(std::move(lock)); });
}

void Outcome::report_if_unobserved(std::unique_lock<std::mutex> lock) {
  if (!forsaken_ || observed_ || !error_) return;
  const Error error = *error_;
  lock.unlock();
  home_->fail({error.code(),
               fmt::format("{} (in an async call whose Future was dropped)", error.what()),
               {error.ranks().begin(), error.ranks().end()}});
}

bool Outcome::ready() const {
  home_->guard().throw_if_inherited();
  if (on_stream_ && !done_) home_->poll_streams();
  return done_;
}

int Outcome::wait() {
  // A GPU gives no sign when a stream passes a call. So we ask it, as cudaStreamSynchronize does,
  // until the call has taken so long that a nap of the watching thread adds next to nothing.
  constexpr Millis kTimeToPoll{20};
  if (on_stream_) {
    for (const Deadline polling(kTimeToPoll); !ready() && !polling.expired();)
      std::this_thread::yield();
  }
  await(bell_, Spin::no, [&] { return ready(); }, [&] { home_->poll_interrupt(); });
  if (!error_) return source_;
  const std::scoped_lock lock(mutex_);
  observed_ = true;
  throw Error(*error_);
}

void Outcome::on_done(Callback callback) {
  home_->guard().throw_if_inherited();
  home_->callbacks().start();
  const std::scoped_lock lock(mutex_);
  if (done_) {
    home_->call_back(std::move(callback), error_);
  } else {
    callbacks_.push_back(std::move(callback));
  }
  observed_ = true;
}

std::shared_ptr<Outcome> handle_on(std::shared_ptr<Outcome> outcome) {
  Outcome* const pointer = outcome.get();
  return {pointer, [outcome = std::move(outcome)](Outcome* /*same*/) { outcome->forsake(); }};
}

}  // namespace internal

bool Future::ready() const { return !outcome_ || outcome_->ready(); }

void Future::wait() const { source(); }

int Future::source() const { return outcome_ ? outcome_->wait() : source_; }

void Future::on_done(std::function<void(const Error*)> callback) const {
  if (!callback) throw Error(Code::invalid_argument, "on_done: the callback is empty");
  if (outcome_) return outcome_->on_done(std::move(callback));
  // A blocking call's Future knows no communicator, which keeps that call from allocating.
  struct Shared {
    std::shared_ptr<internal::Home> home = std::make_shared<internal::Home>(nullptr, Options());
  };
  internal::per_process<Shared>().home->call_back(std::move(callback), std::nullopt);
}

}  // namespace unisono
