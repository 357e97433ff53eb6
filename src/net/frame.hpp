// The framing of every socket message between ranks, or between a rank and a store. Traffic over
// The transports do not use it.
//
// On the wire: five little-endian 32-bit words (magic, kind, argument, key length, value length),
// the key, and the value. The layout and the numbers of the kinds must never change, so that a TCP
// store can serve the clients of any release.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "net/socket.hpp"

namespace unisono::internal {

struct Frame {
  enum class Kind : uint32_t {
    hello,    // a client's first frame; the key is the token
    set,      // a store request
    get,      // a store request; the argument is how many milliseconds to wait for the key
    reply,    // to any request, and to a hello with the right token
    missing,  // the reply to a get that found no value
    denied,   // the reply to a hello with a wrong token
    message,  // for any other protocol, which defines the argument and the value
  };

  static constexpr size_t kMaxKeyBytes = 1 << 10;

  std::string encode() const;

  Kind kind;
  std::string key = {};
  std::string value = {};
  uint32_t argument = 0;
};

// Reads and writes frames on one non-blocking socket.
class FrameStream {
 public:
  explicit FrameStream(Fd socket) : socket_(std::move(socket)) { disable_nagle(socket_); }

  const Fd& socket() const { return socket_; }

  // What to poll for: room to send if anything is queued, and otherwise input.
  pollfd poll_request() const {
    return {socket_.get(), has_queued() ? short{POLLOUT} : short{POLLIN}, 0};
  }

  // Whether the peer has gone, or has sent a malformed or oversized frame.
  bool broken() const { return broken_; }

  // Reads the bytes that have arrived, and returns a frame once it is complete. A header that
  // announces a value longer than `longest_value` breaks the stream before any memory is allocated.
  std::optional<Frame> receive(size_t longest_value);

  void queue(const Frame& frame) { outgoing_ += frame.encode(); }
  bool has_queued() const { return !outgoing_.empty(); }

  // Sends as much of the queue as the socket takes. If the peer has gone, the rest is dropped, but
  // receive() still returns the frames that the peer sent before it went.
  void flush();

 private:
  bool fill(size_t bytes);

  Fd socket_;
  std::string incoming_;
  std::string outgoing_;
  size_t sent_ = 0;
  bool broken_ = false;
};

}  // namespace unisono::internal
