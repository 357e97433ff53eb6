// The framing of messages between ranks as they set up or vote, and between a rank and a store.
//
// On the wire: five little-endian 32-bit words (magic, kind, argument, key length, value length),
// the key, and the value.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "net/connection.hpp"

namespace unisono::internal {

struct Frame {
  enum class Kind : uint32_t {
    set,      // a store request
    get,      // a store request; the argument is how many milliseconds to wait for the key
    reply,    // to any request
    missing,  // the reply to a get that found no value
    message,  // for any other protocol, which defines the argument and the value
  };

  static constexpr size_t kMaxKeyBytes = 1 << 10;

  std::string encode() const;

  Kind kind;
  std::string key = {};
  std::string value = {};
  uint32_t argument = 0;
};

// Reads and writes frames on a Connection. If that has yet to prove itself, frames are held back
// until it has. For one thread at a time.
class FrameStream {
 public:
  // A header that announces a longer value ends the stream, before any memory is allocated.
  FrameStream(Connection connection, size_t max_value_bytes)
      : connection_(std::move(connection)), max_value_bytes_(max_value_bytes) {}

  // It is never read beyond the frame that receive() has returned, so a caller may take it over.
  Connection& connection() { return connection_; }
  Connection::Proof proof() const { return proof_; }
  // Whether the peer has gone, has failed its proof, or has sent a malformed or oversized frame.
  bool has_ended() const { return has_ended_; }

  // Never blocks. If the peer has gone, the frame is dropped, but receive() still returns those
  // that the peer sent before it went.
  void send(const Frame& frame);
  bool has_queued() const { return !outgoing_.empty(); }

  // Drives the connection, and returns the next frame. Returns nothing if the stream has ended, or
  // has been idle for `longest`.
  std::optional<Frame> receive(Millis longest = {});

  // For a caller that waits on many streams, once receive() has returned nothing.
  pollfd poll_request() const {
    return connection_.poll_request(proof_ == Connection::Proof::given && has_queued());
  }

 private:
  std::optional<Frame> receive_now();
  bool fill(size_t bytes);
  void flush();

  Connection connection_;
  size_t max_value_bytes_;
  Connection::Proof proof_ = Connection::Proof::pending;
  bool has_ended_ = false;
  std::string incoming_;
  std::string outgoing_;
  size_t sent_ = 0;
};

}  // namespace unisono::internal
