// One rank's end of a connection to one peer: the transport under the protocol in matcher.hpp. No
// method blocks.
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

  // Whether a message of this size may be sent eagerly, together with its envelope. The peer must
  // buffer eager messages until they are matched, so at most kRingCells may be unmatched.
  virtual bool may_send_eagerly(size_t bytes) = 0;
  // Sends an envelope, with its data if it is eager. Returns false if the ring is full.
  virtual bool push(const Envelope& envelope, ConstBytes data) = 0;
  // The oldest cell from the peer, if any. It stays valid until pop().
  virtual Cell* peek() = 0;
  virtual void pop() = 0;
  virtual void note_eager_matched() = 0;

  // The size of the pieces in which a large message travels.
  virtual size_t slot_bytes_for(size_t /*message_bytes*/) const { return Fifo::kSlotBytes; }
  // Writes piece number `slot` of a large message to one of the peer's FIFOs. Returns false if that
  // FIFO is full.
  virtual bool write_slot(uint8_t fifo, uint64_t slot, size_t slot_bytes, ConstBytes piece) = 0;
  // Tells the peer that this rank has emptied a slot of one of its own FIFOs.
  virtual void note_slot_read(uint8_t fifo) = 0;

  // mark() returns a position that covers all data sent so far. has_delivered() says whether the
  // data up to such a position has reached the peer's host.
  virtual uint64_t mark() { return 0; }
  virtual bool has_delivered(uint64_t /*mark*/) { return true; }

  // Tells the peer that one of its eager messages differed from the receive in count or dtype. Only
  // one report can be pending at a time.
  virtual void report_mismatch(const MismatchReport& report) = 0;
  virtual std::optional<MismatchReport> take_mismatch() = 0;

 protected:
  ~Channel() = default;
};

}  // namespace unisono::internal
