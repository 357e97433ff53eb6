// Point-to-point traffic with another host, and its flow control.
#include "multihost/transport/remote_channel.hpp"

#include "net/wire.hpp"

namespace unisono::internal {
namespace {

constexpr size_t kMostEagerBytes = 64 << 10;
// The most that a receiver buffers for one sender.
constexpr size_t kEagerCredit = 256 << 10;

size_t credit_for(size_t bytes) { return std::max<size_t>(bytes, 4 << 10); }

// A message has the layout of a Cell, whose stamp carries the total of credit returned.
struct RemoteCell {
  uint64_t credit_returned;
  Envelope envelope;
};
static_assert(sizeof(RemoteCell) == sizeof(Cell));

// Sets how far `transfer` has got, given how far its route has. Returns whether that is further.
bool note_position(BulkTransfer& transfer, Mark position) {
  transfer.is_done = position >= transfer.mark;
  return std::exchange(transfer.position, position) != position || transfer.is_done;
}

}  // namespace

void RemoteChannel::on_envelope(ConstBytes message) {
  ConstBytes rest = message;
  on_credit(take<RemoteCell>(rest).credit_returned);
  cells_.emplace_back(message.begin(), message.end());
}

bool RemoteChannel::may_send_eagerly(size_t bytes) {
  const std::scoped_lock lock(mutex_);
  return bytes <= kMostEagerBytes &&
         credit_taken_ + credit_for(bytes) <= credit_regained_ + kEagerCredit;
}

// Credit usually goes back with an envelope. Alone, it must travel as control traffic, because the
// peer may have ended: see tcp_transport.cc.
void RemoteChannel::note_eager_matched(size_t bytes) {
  const std::scoped_lock lock(mutex_);
  credit_owed_ += credit_for(bytes);
  if (credit_owed_ - credit_returned_ < kEagerCredit / 2) return;
  credit_returned_ = credit_owed_;
  transport_.send_message(
      {route_.peer, Traffic::control},
      as_wire(ControlHeader{.kind = ControlKind::credit, .value = credit_owed_}));
}

bool RemoteChannel::push(const Envelope& envelope, ConstBytes data) {
  const std::scoped_lock lock(mutex_);
  credit_returned_ = credit_owed_;
  last_mark_ = transport_.send_message(route_, as_wire(RemoteCell{credit_owed_, envelope}), data);
  if (envelope.kind == Envelope::Kind::eager) credit_taken_ += credit_for(data.size());
  return true;
}

Cell* RemoteChannel::peek() {
  const std::scoped_lock lock(mutex_);
  if (!cells_.empty()) return reinterpret_cast<Cell*>(cells_.front().data());
  transport_.expect_message(route_);
  return nullptr;
}

void RemoteChannel::pop() {
  const std::scoped_lock lock(mutex_);
  cells_.pop_front();
}

// Both ranks start their transfers in the order of the grants, so sends match receives.
void RemoteChannel::start_sending(BulkTransfer& send) {
  const std::scoped_lock lock(mutex_);
  if (!send.data.empty()) send.mark = transport_.send(route_, send.data);
}

void RemoteChannel::start_receiving(BulkTransfer& receive) {
  const std::scoped_lock lock(mutex_);
  if (!receive.data.empty()) receive.mark = transport_.receive(route_, receive.data);
}

bool RemoteChannel::send_some(BulkTransfer& send) {
  const std::scoped_lock lock(mutex_);
  return note_position(send, transport_.progress_on(route_).sent);
}

bool RemoteChannel::receive_some(BulkTransfer& receive) {
  const std::scoped_lock lock(mutex_);
  return note_position(receive, transport_.progress_on(route_).received);
}

void RemoteChannel::withdraw() {
  const std::scoped_lock lock(mutex_);
  transport_.withdraw(Traffic::transfers);
}

bool RemoteChannel::has_delivered(uint64_t mark) {
  const std::scoped_lock lock(mutex_);
  return transport_.progress_on(route_).delivered >= mark;
}

bool RemoteChannel::may_yet_receive() {
  const std::scoped_lock lock(mutex_);
  return transport_.may_yet_receive(route_);
}

uint64_t RemoteChannel::backlog() {
  const std::scoped_lock lock(mutex_);
  return transport_.backlog(route_).data;
}

}  // namespace unisono::internal
