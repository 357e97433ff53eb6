#include "api/deferred.hpp"

#include "api/options.hpp"
#include "core/errors.hpp"
#include "core/wait.hpp"
#include "os/process.hpp"

namespace unisono::internal {

DeferredBackend::DeferredBackend(int rank, int size, const Options& options, Connector connector)
    : rank_(rank), size_(size) {
  resolve_options(options, options_);
  Options watchful = options;
  watchful.interrupted = [giving_up = giving_up_, options] {
    return *giving_up || is_interrupted(options);
  };
  thread_ =
      start_thread("unisono-connect", [this, watchful, connector = std::move(connector)]() mutable {
        connect(watchful, std::move(connector));
      });
}

DeferredBackend::~DeferredBackend() {
  if (!finished_) fail(interruption(rank_));
  thread_.join();
}

void DeferredBackend::connect(const Options& options, Connector connector) {
  std::unique_ptr<Backend> backend;
  std::optional<Error> error = caught([&] { backend = connector(options); });
  connector = nullptr;  // it holds the place, and maybe the port, that the next set-up needs

  conclude(std::move(backend), std::move(error));
}

// By the connecting thread, or by a waiter that has given up on it.
void DeferredBackend::conclude(std::unique_ptr<Backend> backend, std::optional<Error> error) {
  std::unique_lock lock(mutex_);
  if (backend && error_) backend->fail(*error_);
  if (std::exchange(concluding_, true)) return;
  if (!error_) error_ = std::move(error);
  backend_ = std::move(backend);
  // Transfers go out in the order posted. A completion may call fail(), so the lock is let go.
  while (!posted_.empty()) {
    const std::vector<Posted> batches = std::exchange(posted_, {});
    const std::optional<Error> verdict = error_;
    lock.unlock();
    for (const Posted& batch : batches) {
      auto refusal = verdict ? verdict : caught([&] {
        backend_->post(batch.transfers, batch.timeout, *batch.completion);
      });
      if (refusal) batch.completion->complete(std::move(refusal));
    }
    lock.lock();
  }
  finished_ = true;
  bell_.ring();
}

void DeferredBackend::await_outcome() {
  if (finished_) return;
  // Set-up times out by itself, and names the absent. This is for a callback that does not return.
  constexpr Millis kSlack{3000};
  const Deadline deadline(options_.timeout);
  std::optional<Deadline> slack;
  await(
      bell_, Spin::no, [&] { return finished_.load(); },
      [&] {
        if (is_interrupted(options_)) fail(interruption(rank_));
        if (!slack && deadline.expired()) slack.emplace(kSlack);
        if (slack && slack->expired()) {
          fail({Code::timeout, "connect: still waiting for a clique id, or for an earlier set-up"});
        }
        if (*giving_up_) conclude(nullptr, std::nullopt);
      });
}

Backend& DeferredBackend::connected() {
  await_outcome();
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
  connected().post(transfers, timeout, completion);
}

void DeferredBackend::progress(FunctionRef<bool()> done) {
  await_outcome();
  if (backend_) backend_->progress(done);
}

void DeferredBackend::fail(const Error& error) {
  const std::scoped_lock lock(mutex_);
  if (backend_) return backend_->fail(error);
  if (!error_) error_ = error;
  *giving_up_ = true;
}

std::optional<Error> DeferredBackend::health() {
  const std::scoped_lock lock(mutex_);
  return backend_ ? backend_->health() : error_;
}

GroupStatus DeferredBackend::status() {
  const std::scoped_lock lock(mutex_);
  return backend_ ? backend_->status() : GroupStatus{error_};
}

std::optional<Error> DeferredBackend::failure() {
  const std::scoped_lock lock(mutex_);
  return backend_ ? backend_->failure() : error_;
}

Algorithm DeferredBackend::last_algorithm() const {
  return finished_ && backend_ ? backend_->last_algorithm() : Algorithm::automatic;
}

std::string DeferredBackend::describe() const {
  if (!finished_) return "connecting";
  return backend_ ? backend_->describe() : "not connected";
}

}  // namespace unisono::internal
