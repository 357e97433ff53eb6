// The point-to-point Channel to a rank on another host. Envelopes, data and receipts all travel as
// control messages.
#pragma once

#include <array>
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
      : member_(member), transport_(transport), mutex_(mutex), peer_(peer) {}

  // Handles a message from the peer. The caller must hold the mutex.
  void on_control_message(const ControlHeader& head, ConstBytes body);

  bool may_send_eagerly(size_t bytes) override;
  bool push(const Envelope& envelope, ConstBytes data) override;
  Cell* peek() override;
  void pop() override;
  void note_eager_matched() override;
  bool write_slot(uint8_t fifo, uint64_t slot, size_t slot_bytes, ConstBytes piece) override;
  void note_slot_read(uint8_t fifo) override;
  uint64_t mark() override { return data_sent_; }
  bool has_delivered(uint64_t mark) override;
  void report_mismatch(const MismatchReport& report) override;
  std::optional<MismatchReport> take_mismatch() override;

 private:
  // What a receiver reports back, for flow control. Both counts are totals since the channel
  // opened.
  struct Receipt {
    uint64_t arrived = 0;  // eager messages and slots
    uint64_t eager_matched = 0;
  };

  // A receipt that names a `fifo` also tells the peer that one more slot of that fifo is free.
  void send_receipt(uint8_t fifo = kFifos);

  const Member& member_;
  Transport& transport_;
  std::mutex& mutex_;
  int peer_;
  std::deque<std::vector<std::byte>> cells_;
  std::optional<MismatchReport> report_;
  Receipt ours_;
  Receipt theirs_;
  uint64_t data_sent_ = 0;
  uint64_t eager_sent_ = 0;
  // For each fifo, how many slots of its current message the peer has read.
  std::array<uint64_t, kFifos> slots_read_{};
};

}  // namespace unisono::internal
