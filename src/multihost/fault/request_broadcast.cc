// The non-blocking connections and retries behind a RequestBroadcast.
#include "multihost/fault/request_broadcast.hpp"

#include <cerrno>
#include <utility>

#include "core/text.hpp"
#include "net/address.hpp"

namespace unisono::internal {
namespace {

constexpr size_t kMostConnections = 256;
constexpr Millis kRetryAfter{10};
// Connections that end free their descriptors, so a shortage is an error only if no reply comes for
// this long.
constexpr Millis kShortageCountsAfter{300};

}  // namespace

void RequestBroadcast::ask(int rank) {
  if (unanswered_.insert(rank).second) due_.emplace(ticks(), rank);
}

// Only a refused connection proves a death. Any other error may be the network's fault, so the rank
// is tried again.
void RequestBroadcast::on_error(int rank, int error, OnReply on_reply) {
  if (error != ECONNREFUSED) return void(due_.emplace(ticks() + kRetryAfter.count(), rank));
  unanswered_.erase(rank);
  on_reply(rank, nullptr);
}

void RequestBroadcast::start_connections(OnReply on_reply) {
  const int64_t now = ticks();
  while (pending_.size() < kMostConnections && !due_.empty() && due_.begin()->first <= now) {
    const int rank = due_.extract(due_.begin()).mapped();
    const AcceptorAddress& acceptor = acceptors_[rank];
    int error = 0;
    Fd socket = start_connecting(Address::parse(acceptor.address), error);
    if (is_shortage(error)) {
      if (!shortage_) shortage_.emplace(kShortageCountsAfter);
      if (shortage_->expired()) throw shortage_error(error);
    }
    if (error != 0) {
      on_error(rank, error, on_reply);
      continue;
    }
    pending_.push_back({rank, Client(std::move(socket), to_hex(acceptor.secret), kMaxPaxosBytes)});
    pending_.back().client.send({.kind = Frame::Kind::message, .value = request_});
  }
}

bool RequestBroadcast::advance(Pending& pending, OnReply on_reply) {
  pending.idle.restart();
  if (!std::exchange(pending.is_connected, true)) {
    if (const int error = connection_error(pending.client.socket()); error != 0) {
      on_error(pending.rank, error, on_reply);
      return true;
    }
  }
  const std::optional<Frame> frame = pending.client.receive();
  if (pending.client.has_ended()) on_error(pending.rank, ECONNRESET, on_reply);
  if (!frame) return pending.client.has_ended();
  unanswered_.erase(pending.rank);
  shortage_.reset();
  PaxosReply reply = PaxosReply::from_wire(frame->value);
  on_reply(pending.rank, &reply);
  return true;
}

void RequestBroadcast::advance(OnReply on_reply) {
  start_connections(on_reply);
  std::vector<pollfd> watched;
  for (const Pending& pending : pending_) watched.push_back(pending.client.poll_request());
  poll_for(watched, kRetryAfter);
  auto event = watched.begin();
  for (auto pending = pending_.begin(); pending != pending_.end(); ++event) {
    const bool is_stale = event->revents == 0 && pending->idle.expired();
    if (is_stale) on_error(pending->rank, ETIMEDOUT, on_reply);
    const bool is_over = is_stale || (event->revents != 0 && advance(*pending, on_reply));
    pending = is_over ? pending_.erase(pending) : std::next(pending);
  }
}

}  // namespace unisono::internal
