// Connects a backend in the background, and queues the transfers that are posted meanwhile.
#include "api/deferred.hpp"

#include "api/options.hpp"
#include "core/errors.hpp"
#include "core/wait.hpp"

namespace unisono::internal {

DeferredBackend::DeferredBackend(int rank, int size, const Options& options, Connector connector)
    : Backend(rank, size) {
  resolve_options(options, options_);
  Options cancellable = options;
  cancellable.interrupted = [giving_up = giving_up_, options] {
    return *giving_up || is_interrupted(options);
  };
  // The options and the connector are moved out of the task as it starts, so that the connecting
  // thread is the one that destroys them.
  task_.emplace([this, cancellable, connector = std::move(connector)]() mutable {
    connect(std::exchange(cancellable, {}), std::exchange(connector, nullptr));
  });
}

DeferredBackend::~DeferredBackend() {
  if (!finished_) fail(interruption(rank()));
  caught([&] { task_->join(); });
}

void DeferredBackend::connect(const Options& options, Connector connector) {
  std::unique_ptr<Backend> backend;
  std::optional<Error> error = caught([&] { backend = connector(options); });
  // The connector holds the SetUpTurn, and maybe the TCP port, that the next set-up needs.
  connector = nullptr;

  finish(std::move(backend), std::move(error));
}

// Publishes the result of connecting. Called by the connecting thread, or by a waiter that has
// given up on that thread. The first caller's result stands.
void DeferredBackend::finish(std::unique_ptr<Backend> backend, std::optional<Error> error) {
  std::unique_lock lock(mutex_);
  if (backend && error_) backend->health().fail(*error_);
  if (std::exchange(finishing_, true)) return;
  if (!error_) error_ = std::move(error);
  backend_ = std::move(backend);
  // Queued transfers are passed on in the order posted. A completion may call fail(), so the lock
  // is released meanwhile.
  while (!posted_.empty()) {
    const std::vector<Posted> batches = std::exchange(posted_, {});
    const std::optional<Error> failure = error_;
    lock.unlock();
    for (const Posted& batch : batches) {
      auto refusal = failure ? failure : caught([&] {
        backend_->transfers().post(batch.transfers, batch.timeout, *batch.completion);
      });
      if (refusal) batch.completion->complete(std::move(refusal));
    }
    lock.lock();
  }
  finished_ = true;
  bell_.ring();
}

// Returns early once `done()` is true.
void DeferredBackend::await_outcome(FunctionRef<bool()> done, FunctionRef<void()> before_sleep) {
  if (finished_) return;
  // Set-up has its own time-out, whose error names the missing ranks. The longer time-out here is
  // for a user's callback that never returns.
  constexpr Millis kSlack{3000};
  Options quiet = options_;
  quiet.warn_after = Millis::max();
  SupervisedWait wait(rank(), std::min(options_.timeout, Millis::max() - kSlack) + kSlack, quiet);
  const auto give_up_if_failed = [&] {
    if (*giving_up_) finish(nullptr, std::nullopt);
    before_sleep();
  };
  const auto awaited = [] {
    return Absence{"connect", {}, "", "a clique id, or an earlier set-up"};
  };
  const auto is_finished = [&] { return finished_ || done(); };
  while (const auto error =
             caught([&] { wait.until(bell_, nullptr, is_finished, give_up_if_failed, awaited); }))
    fail(*error);
}

Backend& DeferredBackend::connected() {
  await_outcome([] { return false; }, [] {});
  if (!backend_) throw Error(error_.value());
  return *backend_;
}

std::unique_ptr<Backend> DeferredBackend::take() {
  connected();
  if (error_) throw Error(*error_);
  return std::move(backend_);
}

void DeferredBackend::post(std::span<const Transfer> transfers, Millis timeout,
                           Completion& completion) {
  if (!finished_) {
    const std::scoped_lock lock(mutex_);
    if (!finished_)
      return posted_.push_back({{transfers.begin(), transfers.end()}, timeout, &completion});
  }
  connected().transfers().post(transfers, timeout, completion);
}

void DeferredBackend::progress(FunctionRef<bool()> done, FunctionRef<void()> before_sleep) {
  await_outcome(done, before_sleep);
  if (finished_ && backend_) backend_->transfers().progress(done, before_sleep);
}

void DeferredBackend::fail(const Error& error) {
  const std::scoped_lock lock(mutex_);
  if (backend_) return backend_->health().fail(error);
  if (!error_) error_ = error;
  *giving_up_ = true;
}

std::optional<Error> DeferredBackend::check() {
  const std::scoped_lock lock(mutex_);
  return backend_ ? backend_->health().check() : error_;
}

GroupStatus DeferredBackend::status() {
  const std::scoped_lock lock(mutex_);
  return backend_ ? backend_->health().status() : GroupStatus{error_};
}

std::optional<Error> DeferredBackend::failure() {
  const std::scoped_lock lock(mutex_);
  return backend_ ? backend_->health().failure() : error_;
}

std::vector<int> DeferredBackend::awaited_by(const Completion* completion) {
  return finished_ && backend_ ? backend_->transfers().awaited_by(completion) : std::vector<int>();
}

void DeferredBackend::cancel_receives(const Error& error, bool only_standing) {
  if (finished_ && backend_) backend_->transfers().cancel_receives(error, only_standing);
}

std::vector<int> DeferredBackend::late_ranks() {
  return finished_ && backend_ ? backend_->health().late_ranks() : std::vector<int>();
}

void DeferredBackend::announce_closing() {
  if (finished_ && backend_) backend_->health().announce_closing();
}

Activity* DeferredBackend::activity() {
  return finished_ && backend_ ? backend_->health().activity() : nullptr;
}

Statistics DeferredBackend::statistics() {
  return finished_ && backend_ ? backend_->health().statistics() : Statistics();
}

Algorithm DeferredBackend::last_algorithm() const {
  return finished_ && backend_ ? backend_->last_algorithm() : Algorithm::automatic;
}

std::string DeferredBackend::describe() const {
  if (!finished_) return "connecting";
  return backend_ ? backend_->describe() : "not connected";
}

}  // namespace unisono::internal
