// The non-blocking connections and retries behind a RequestBroadcast.
#include "elastic/request_broadcast.hpp"

#include <utility>

namespace unisono::internal {
namespace {

constexpr size_t kMostConnections = 128;
// A rank that is silent for this long goes to the back of the queue. If its connection was open,
// that may be stuck behind an outage that has ended.
constexpr Millis kTurn{2000};
// Connections that end free their descriptors, so a shortage is an error only if no reply comes for
// this long.
constexpr Millis kShortageCountsAfter{300};

}  // namespace

void RequestBroadcast::ask(int rank) {
  if (unanswered_.insert(rank).second) queued_.push_back(rank);
}

void RequestBroadcast::start_next() {
  const int rank = queued_.front();
  queued_.pop_front();
  const Contact contact = Contact::from_wire(acceptors_.contacts[rank]);
  Pending& pending = pending_.emplace_back(
      Pending{rank, contact.dialer(Contact::Service::election, acceptors_.key)});
  if (auto idle = acceptors_.idle.extract(rank))
    pending.stream.emplace(std::move(idle.mapped())).send({Frame::Kind::message, "", request_});
}

// Returns whether the rank's turn is over.
bool RequestBroadcast::advance(Pending& pending, OnReply on_reply) {
  if (!unanswered_.contains(pending.rank)) return true;
  const auto dial = [&] {
    if (std::optional<Connection> connection = pending.dialer.advance()) {
      pending.stream.emplace(std::move(*connection), kMaxPaxosBytes)
          .send({Frame::Kind::message, "", request_});
      pending.age.restart();
    }
  };
  if (const auto shortage = pending.stream ? std::nullopt : caught(dial)) {
    acceptors_.idle.clear();
    if (!shortage_) shortage_.emplace(kShortageCountsAfter);
    if (shortage_->expired()) throw Error(*shortage);
  }
  const std::optional<Frame> frame = pending.stream ? pending.stream->receive() : std::nullopt;
  if (!frame) {
    const bool is_stale = pending.age.elapsed() > kTurn && (pending.stream || !queued_.empty());
    const bool is_over = is_stale || (pending.stream && pending.stream->has_ended());
    if (is_over) queued_.push_back(pending.rank);
    return is_over;
  }
  unanswered_.erase(pending.rank);
  shortage_.reset();
  if (acceptors_.idle.size() < kMostConnections)
    acceptors_.idle.emplace(pending.rank, std::move(*pending.stream));
  PaxosReply reply = PaxosReply::from_wire(frame->value);
  on_reply(pending.rank, reply);
  return true;
}

void RequestBroadcast::advance(OnReply on_reply) {
  const bool has_started = pending_.size() < kMostConnections && !queued_.empty();
  while (pending_.size() < kMostConnections && !queued_.empty()) start_next();
  std::vector<pollfd> watched;
  for (const Pending& pending : pending_) {
    pending.stream ? watched.push_back(pending.stream->poll_request())
                   : pending.dialer.add_poll_requests(watched);
  }
  if (!has_started) poll_for(watched, Millis(10));
  pending_.remove_if([&](Pending& pending) { return advance(pending, on_reply); });
}

}  // namespace unisono::internal
