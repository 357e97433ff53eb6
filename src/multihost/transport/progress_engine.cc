#include "multihost/transport/progress_engine.hpp"

#include <sys/eventfd.h>

#include "net/socket.hpp"
#include "net/wire.hpp"
#include "os/process.hpp"

namespace unisono::internal {

ProgressEngine::ProgressEngine(Member& member, std::unique_ptr<Transport> transport)
    : member_(member),
      transport_(std::move(transport)),
      alarm_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!alarm_) throw os_error("cannot make an eventfd");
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

void ProgressEngine::wake() const { eventfd_write(alarm_.get(), 1); }

RemoteChannel& ProgressEngine::locked_channel(int rank) {
  return channels_.try_emplace(rank, member_, *transport_, mutex_, rank).first->second;
}

Channel& ProgressEngine::channel_to(int rank) {
  const std::scoped_lock lock(mutex_);
  return locked_channel(rank);
}

void ProgressEngine::hear(int from, ConstBytes note) {
  if (from < 0 || from >= member_.size()) return;
  const auto cause = caught([&] {
    ConstBytes body = note;
    const auto head = take<ControlHeader>(body);
    if (head.kind <= ControlKind::report) return locked_channel(from).hear(head, body);
    if (head.kind != ControlKind::delivered) return handler_->hear(from, note);
    ++deliveries_[from];
  });
  if (cause) member_.fail(blame("the network", member_.rank(), *cause));
}

bool ProgressEngine::advance() {
  bool moved = false;
  if (const auto cause = caught([&] { moved = transport_->progress(this); }))
    member_.fail(blame("the network", member_.rank(), *cause));
  if (moved) member_.state().mail_bell.ring();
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

// While a waiting thread drives the transport, this one keeps out of its way: to wake for each
// message would take the core that the message is for.
void ProgressEngine::serve() {
  constexpr Millis kNapWhileDriven{2};
  constexpr Millis kChoresEvery{10};
  Deadline next_chores(kChoresEvery);
  while (!closing_) {
    std::unique_lock lock(mutex_);
    if (next_chores.expired()) {
      next_chores.restart();
      caught([&] { handler_->run_periodic_work(*transport_); });
    }
    const bool stands_back = std::exchange(was_driven_, false) && sleepers_ == 0;
    const int events = stands_back || advance() ? -1 : transport_->arm();
    lock.unlock();
    if (events < 0 && !stands_back) {
      std::this_thread::yield();
      continue;
    }
    std::array<pollfd, 2> watched{{{alarm_.get(), POLLIN, 0}, {events, POLLIN, 0}}};
    caught([&] { poll_for(watched, stands_back ? kNapWhileDriven : kChoresEvery); });
    eventfd_t count = 0;
    if (watched[0].revents != 0) eventfd_read(alarm_.get(), &count);
  }
}

}  // namespace unisono::internal
