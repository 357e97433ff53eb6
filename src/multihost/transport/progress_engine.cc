#include "multihost/transport/progress_engine.hpp"

#include <sys/eventfd.h>

#include "net/socket.hpp"
#include "net/wire.hpp"
#include "os/process.hpp"

namespace unisono::internal {

Port::Port(Member& member, std::unique_ptr<Link> link)
    : member_(member), link_(std::move(link)), alarm_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
  if (!alarm_) throw os_error("cannot make an eventfd");
}

void Port::start(Handler& handler) {
  handler_ = &handler;
  thread_ = start_thread("unisono-network", [this] { serve(); });
}

void Port::stop() {
  closing_ = true;
  wake();
  if (thread_.joinable()) thread_.join();
}

void Port::wake() const { eventfd_write(alarm_.get(), 1); }

FarRoute& Port::locked_route(int rank) {
  return routes_.try_emplace(rank, member_, *link_, mutex_, rank).first->second;
}

Route& Port::route_to(int rank) {
  const std::scoped_lock lock(mutex_);
  return locked_route(rank);
}

void Port::hear(int from, ConstBytes note) {
  if (from < 0 || from >= member_.size()) return;
  const auto cause = caught([&] {
    ConstBytes body = note;
    const auto head = take<NoteHead>(body);
    if (head.kind <= NoteKind::complaint) return locked_route(from).hear(head, body);
    if (head.kind != NoteKind::delivered) return handler_->hear(from, note);
    ++deliveries_[from];
  });
  if (cause) member_.fail(blame("the network", member_.rank(), *cause));
}

bool Port::advance() {
  bool moved = false;
  if (const auto cause = caught([&] { moved = link_->progress(this); }))
    member_.fail(blame("the network", member_.rank(), *cause));
  if (moved) member_.seat().mail_bell.ring();
  return moved;
}

void Port::progress() {
  const std::scoped_lock lock(mutex_);
  was_driven_ = true;
  advance();
}

void Port::add_sleepers(int count) {
  if (sleepers_.fetch_add(count) == 0) wake();
}

// While a waiting thread drives the link, this one keeps out of its way: to wake for each message
// would take the core that the message is for.
void Port::serve() {
  constexpr Millis kNapWhileDriven{2};
  constexpr Millis kChoresEvery{10};
  Deadline next_chores(kChoresEvery);
  while (!closing_) {
    std::unique_lock lock(mutex_);
    if (next_chores.expired()) {
      next_chores.restart();
      caught([&] { handler_->do_chores(*link_); });
    }
    const bool stands_back = std::exchange(was_driven_, false) && sleepers_ == 0;
    const int events = stands_back || advance() ? -1 : link_->arm();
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
