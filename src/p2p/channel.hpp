// One rank's end of the way to a peer, for the protocol in exchange.hpp. Nothing here waits.
#pragma once

#include <optional>
#include <utility>

#include "core/call.hpp"
#include "p2p/message.hpp"

namespace unisono::internal {

// For one thread at a time.
class Channel {
 public:
  using MismatchReport = std::pair<Envelope, Envelope>;  // what was sent, and what was wanted

  static std::byte* data_of(Cell& cell) { return reinterpret_cast<std::byte*>(&cell + 1); }

  // Whether a message may travel with its envelope. The peer must keep such messages until they are
  // matched, so only a ringful may be outstanding.
  virtual bool may_send_eagerly(size_t bytes) = 0;
  // False if there is no room.
  virtual bool push(const Envelope& envelope, ConstBytes data) = 0;
  // The oldest cell from the peer, if any. It stays valid until pop().
  virtual Cell* peek() = 0;
  virtual void pop() = 0;
  virtual void note_eager_matched() = 0;

  // Fills slot number `slot` of a fifo of the peer's. False if that is full.
  virtual bool write_slot(uint8_t fifo, uint64_t slot, ConstBytes piece) = 0;
  // We have emptied a slot of our own fifo.
  virtual void note_slot_read(uint8_t fifo) = 0;

  // Stands for all data sent so far, and says whether that has reached the peer's host.
  virtual uint64_t mark() { return 0; }
  virtual bool has_delivered(uint64_t /*mark*/) { return true; }

  // Tells the peer that an eager message did not fit. It hears of one at a time.
  virtual void report_mismatch(const MismatchReport& report) = 0;
  virtual std::optional<MismatchReport> take_mismatch() = 0;

 protected:
  ~Channel() = default;
};

}  // namespace unisono::internal
