// One rank's end of a connection to one peer: the transport under the protocol in matcher.hpp. No
// method blocks.
#pragma once

#include <optional>
#include <utility>

#include "core/call.hpp"
#include "p2p/message.hpp"

namespace unisono::internal {

// One side of a large message whose data may flow.
struct BulkTransfer {
  Bytes data;
  uint8_t fifo = 0;  // if both ranks are on one host
  bool is_done = false;
  uint64_t position = 0;  // for the channel's own use
  uint64_t mark = 0;      // as from Channel::mark(), or where a stream starts in its FIFO
};

// For one thread at a time.
class Channel {
 public:
  static std::byte* data_of(Cell& cell) { return reinterpret_cast<std::byte*>(&cell + 1); }

  // Whether a message of this size may be sent eagerly, together with its envelope. The peer must
  // buffer eager messages until they are matched, so only a few may be unmatched.
  virtual bool may_send_eagerly(size_t bytes) = 0;
  // Sends an envelope, with its data if it is eager. Returns false if the ring is full.
  virtual bool push(const Envelope& envelope, ConstBytes data) = 0;
  // Sends an envelope of a stream, and fills in `send`, if this rank has a FIFO free.
  virtual bool push_stream(Envelope /*envelope*/, BulkTransfer& /*send*/) { return false; }
  // The oldest cell from the peer, if any. It stays valid until pop().
  virtual Cell* peek() = 0;
  virtual void pop() = 0;
  virtual void note_eager_matched(size_t bytes) = 0;

  // The receiver starts before it pushes its grant, and the sender as soon as it sees that.
  virtual void start_receiving(BulkTransfer& receive) = 0;
  virtual void start_sending(BulkTransfer& /*send*/) {}
  // These two return whether the transfer has made progress.
  virtual bool send_some(BulkTransfer& send) = 0;
  virtual bool receive_some(BulkTransfer& receive) = 0;
  // After the group has failed: ensures that nothing touches the data of unfinished transfers.
  virtual void withdraw() {}

  // mark() returns a position that covers all data sent so far. has_delivered() says whether the
  // data up to such a position will reach the peer even if this process ends.
  virtual uint64_t mark() { return 0; }
  virtual bool has_delivered(uint64_t /*mark*/) { return true; }
  // Whether data that the peer sent before it ended may still be on its way.
  virtual bool may_yet_receive() { return false; }
  // The bytes that count as sent, and are still on their way.
  virtual uint64_t backlog() { return 0; }

 protected:
  ~Channel() = default;
};

}  // namespace unisono::internal
