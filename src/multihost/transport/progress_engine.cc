// Dispatches control messages, and runs the background thread that drives the transport.
#include "multihost/transport/progress_engine.hpp"

#include <sys/eventfd.h>

#include "net/socket.hpp"
#include "net/wire.hpp"
#include "os/process.hpp"

namespace unisono::internal {

ProgressEngine::ProgressEngine(Member& member, std::unique_ptr<Transport> transport)
    : member_(member),
      transport_(std::move(transport)),
      wake_fd_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!wake_fd_) throw os_error("cannot make an eventfd");
}

void ProgressEngine::start(Handler& handler) {
  handler_ = &handler;
  thread_ = start_thread("unisono-network", [this] { serve(); });
}

void ProgressEngine::stop() {
  closing_ = true;
  wake();
  if (thread_.joinable()) thread_.join();
}

void ProgressEngine::wake() const { eventfd_write(wake_fd_.get(), 1); }

RemoteChannel& ProgressEngine::locked_channel(int rank) {
  return channels_.try_emplace(rank, member_, *transport_, mutex_, rank).first->second;
}

Channel& ProgressEngine::channel_to(int rank) {
  const std::scoped_lock lock(mutex_);
  return locked_channel(rank);
}

void ProgressEngine::on_message(Route from, ConstBytes message) {
  if (from.peer < 0 || from.peer >= member_.size()) return;
  const auto cause = caught([&] {
    if (from.traffic == Traffic::transfers) return locked_channel(from.peer).on_envelope(message);
    ConstBytes body = message;
    const auto head = take<ControlHeader>(body);
    if (head.kind != ControlKind::credit) return handler_->on_message(from, message);
    locked_channel(from.peer).on_credit(head.value);
  });
  if (cause) fail_with(*cause);
}

void ProgressEngine::on_end(Route route, Ending ending) {
  if (route.peer >= 0 && route.peer < member_.size()) handler_->on_end(route, ending);
}

// Wording the error needs memory, which may be what has run out.
void ProgressEngine::fail_with(const Error& cause) {
  if (caught([&] { member_.fail(blame("the network", member_.rank(), cause)); }))
    member_.fail(cause);
}

bool ProgressEngine::advance() {
  bool moved = false;
  if (const auto cause = caught([&] { moved = transport_->progress(this); })) fail_with(*cause);
  if (moved) member_.state().p2p_bell.ring();
  return moved;
}

void ProgressEngine::progress() {
  const std::scoped_lock lock(mutex_);
  was_driven_ = true;
  advance();
}

void ProgressEngine::add_sleepers(int count) {
  if (sleepers_.fetch_add(count) == 0) wake();
}

// The background thread's loop. While a waiting thread drives the transport, this thread only naps:
// waking for each message would take the core from the thread that the message is for.
void ProgressEngine::serve() {
  constexpr Millis kNapWhileDriven{2};
  constexpr Millis kPeriodicWorkEvery{10};
  Deadline next_periodic_work(kPeriodicWorkEvery);
  while (!closing_) {
    std::unique_lock lock(mutex_);
    if (next_periodic_work.expired()) {
      next_periodic_work.restart();
      if (const auto cause = caught([&] { handler_->run_periodic_work(); })) fail_with(*cause);
    }
    const bool is_driven_elsewhere = std::exchange(was_driven_, false) && sleepers_ == 0;
    const int events = is_driven_elsewhere || advance() ? -1 : transport_->arm();
    lock.unlock();
    if (events < 0 && !is_driven_elsewhere) {
      std::this_thread::yield();
      continue;
    }
    std::array<pollfd, 2> watched{{{wake_fd_.get(), POLLIN, 0}, {events, POLLIN, 0}}};
    caught([&] { poll_for(watched, is_driven_elsewhere ? kNapWhileDriven : kPeriodicWorkEvery); });
    eventfd_t count = 0;
    if (watched[0].revents != 0) eventfd_read(wake_fd_.get(), &count);
  }
}

}  // namespace unisono::internal
