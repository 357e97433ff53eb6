#include "multihost/fault/request_broadcast.hpp"

#include <cerrno>

#include "net/address.hpp"
#include "net/socket.hpp"

namespace unisono::internal {
namespace {

constexpr size_t kMostVisits = 256;
constexpr Millis kCanvassNap{10};

}  // namespace

void RequestBroadcast::ask(int rank) {
  if (unheard_.insert(rank).second) due_.emplace(ticks(), rank);
}

// A connection that breaks may have been cut on the way, so only a refusal ends the asking.
void RequestBroadcast::end_visit(int rank, int error, Hear hear) {
  if (error != ECONNREFUSED) return void(due_.emplace(ticks() + kCanvassNap.count(), rank));
  unheard_.erase(rank);
  hear(rank, nullptr);
}

void RequestBroadcast::start_visits(Hear hear) {
  const int64_t now = ticks();
  while (visits_.size() < kMostVisits && !due_.empty() && due_.begin()->first <= now) {
    const int rank = due_.extract(due_.begin()).mapped();
    const AcceptorAddress& box = boxes_[rank];
    int error = 0;
    Fd socket = start_connecting(Address::parse(box.address), error);
    if (error != 0) {
      end_visit(rank, error, hear);
    } else {
      visits_.push_back(
          {rank, std::move(socket), {box.secret, request_}, IncomingLetter(box.secret)});
    }
  }
}

bool RequestBroadcast::advance(Visit& visit, Hear hear) {
  visit.patience.restart();
  if (!std::exchange(visit.is_connected, true)) {
    if (const int error = connection_error(visit.socket); error != 0) {
      end_visit(visit.rank, error, hear);
      return true;
    }
  }
  const Delivery state =
      visit.has_asked ? visit.reply.read_from(visit.socket) : visit.request.write_to(visit.socket);
  if (state == Delivery::under_way) return false;
  if (state == Delivery::broken) {
    end_visit(visit.rank, ECONNRESET, hear);
    return true;
  }
  if (!std::exchange(visit.has_asked, true)) return false;
  unheard_.erase(visit.rank);
  Reply reply = Reply::from_wire(visit.reply.body());
  hear(visit.rank, &reply);
  return true;
}

void RequestBroadcast::advance(Hear hear) {
  start_visits(hear);
  std::vector<pollfd> watched;
  for (const Visit& visit : visits_)
    watched.push_back({visit.socket.get(), visit.has_asked ? short{POLLIN} : short{POLLOUT}, 0});
  poll_for(watched, kCanvassNap);
  auto event = watched.begin();
  for (auto visit = visits_.begin(); visit != visits_.end(); ++event) {
    const bool is_stale = event->revents == 0 && visit->patience.expired();
    if (is_stale) end_visit(visit->rank, ETIMEDOUT, hear);
    const bool is_over = is_stale || (event->revents != 0 && advance(*visit, hear));
    visit = is_over ? visits_.erase(visit) : std::next(visit);
  }
}

}  // namespace unisono::internal
