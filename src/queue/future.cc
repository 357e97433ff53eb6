// The public methods of Future.
#include <unisono/executor.hpp>
#include <unisono/future.hpp>

#include "core/errors.hpp"
#include "queue/queue.hpp"

namespace unisono {
namespace {

internal::Queue& queue_of(const internal::Request& request) {
  request.queue.guard().throw_if_inherited();
  return request.queue;
}

}  // namespace

void Future::hold() const noexcept { ++request_->futures; }

void Future::let_go() const noexcept {
  const bool is_last = request_->futures == 1 || request_->futures.fetch_sub(1) == 1;
  if (is_last && !request_->queue.guard().inherited())
    internal::caught([&] { request_->queue.drop(*request_); });
}

bool Future::ready() const {
  return request_ == nullptr || queue_of(*request_).is_ready(*request_);
}

void Future::wait() const { wait_for(no_timeout); }

void Future::wait_for(std::chrono::milliseconds timeout) const {
  if (timeout.count() < 0)
    internal::reject("wait_for: the time-out is {} ms, and must not be negative", timeout.count());
  if (request_ != nullptr) queue_of(*request_).wait(*request_, timeout);
}

int Future::source() const {
  wait();
  return request_ != nullptr ? request_->source : source_;
}

void Future::on_done(std::function<void(const Error*)> callback) const {
  if (!callback) throw Error(Code::invalid_argument, "on_done: the callback is empty");
  if (request_ != nullptr) return queue_of(*request_).on_done(*request_, std::move(callback));
  // A blocking call's Future has no request, so that the call need not make one. Its callbacks
  // therefore run on one thread that the whole process shares.
  struct Shared {
    internal::SerialThread thread{"unisono-notify"};
  };
  internal::per_process<Shared>().thread.post(
      [callback = std::move(callback)] { internal::caught([&] { callback(nullptr); }); });
}

}  // namespace unisono
