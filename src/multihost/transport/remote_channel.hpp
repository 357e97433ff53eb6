// The point-to-point Channel to a rank on another host. Envelopes travel as messages, and the data
// of a large transfer as bulk, between the callers' own buffers.
#pragma once

#include <deque>
#include <mutex>

#include "multihost/transport/control_message.hpp"
#include "multihost/transport/transport.hpp"
#include "shm/member.hpp"

namespace unisono::internal {

class RemoteChannel final : public Channel {
 public:
  // `mutex` guards the transport and this channel's state.
  RemoteChannel(const Member& member, Transport& transport, std::mutex& mutex, int peer)
      : member_(member), transport_(transport), mutex_(mutex), route_{peer, Traffic::transfers} {}

  // These two handle a message from the peer. The caller must hold the mutex.
  void on_envelope(ConstBytes message);
  void on_credit(uint64_t total) { credit_regained_ = std::max(credit_regained_, total); }

  bool may_send_eagerly(size_t bytes) override;
  bool push(const Envelope& envelope, ConstBytes data) override;
  Cell* peek() override;
  void pop() override;
  void note_eager_matched(size_t bytes) override;
  void start_sending(BulkTransfer& send) override;
  void start_receiving(BulkTransfer& receive) override;
  bool send_some(BulkTransfer& send) override;
  bool receive_some(BulkTransfer& receive) override;
  void withdraw() override;
  uint64_t mark() override { return last_mark_; }
  bool has_delivered(uint64_t mark) override;
  bool may_yet_receive() override;
  uint64_t backlog() override;

 private:
  const Member& member_;
  Transport& transport_;
  std::mutex& mutex_;
  Route route_;
  std::deque<std::vector<std::byte>> cells_;
  Mark last_mark_ = 0;

  // An eager message takes credit, which the receiver returns once it has matched the message. All
  // four are totals since the channel opened.
  uint64_t credit_taken_ = 0;
  uint64_t credit_regained_ = 0;
  uint64_t credit_owed_ = 0;
  uint64_t credit_returned_ = 0;
};

}  // namespace unisono::internal
