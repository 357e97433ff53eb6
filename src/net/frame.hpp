// What the TCP store's client and server send each other. A client says hello, and then sends one
// request at a time; each frame gets one in reply.
//
// On the wire: five little-endian 32-bit words (magic, kind, wait, key length, value length), the
// key, and the value.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "os/handles.hpp"

namespace unisono::internal {

struct Frame {
  enum class Kind : uint32_t {
    hello,  // the key is the token
    set,
    get,
    done,     // with the value, in reply to a get
    missing,  // no such key within `wait_millis`
    denied,   // a wrong token
  };

  std::string encode() const;

  Kind kind;
  std::string key = {};
  std::string value = {};
  uint32_t wait_millis = 0;
};

// The frames of one non-blocking socket.
class FrameStream {
 public:
  explicit FrameStream(Fd socket) : socket_(std::move(socket)) {}

  const Fd& socket() const { return socket_; }

  // The peer has gone, or has sent something that is no frame or is past a limit.
  bool broken() const { return broken_; }

  // Reads what has come, and returns a frame once it is whole. A header that promises a value of
  // more than `longest_value` breaks the stream before any memory is set aside.
  std::optional<Frame> receive(size_t longest_value);

  void queue(const Frame& frame) { outgoing_ += frame.encode(); }
  bool has_queued() const { return !outgoing_.empty(); }

  // Sends as much as the socket takes.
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
