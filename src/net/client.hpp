// The client side of a Listener: presents the token, then sends requests and receives replies.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "net/frame.hpp"

namespace unisono::internal {

// For one thread at a time.
class Client {
 public:
  enum class State : uint8_t {
    greeting,  // the listener has not answered our hello yet
    open,
    denied,  // the listener rejected the token
    closed,  // the peer has gone, or does not speak this protocol
  };

  // `socket` is connected, or will be by the first receive().
  Client(Fd socket, const std::string& token, size_t max_value_bytes);

  State state() const { return state_; }
  bool has_ended() const { return state_ > State::open; }

  // Never blocks. Frames are held back until the listener has accepted the token.
  void send(Frame frame);

  // Drives the connection, and returns the next frame. Returns nothing if the connection has ended,
  // or has been idle for `longest`.
  std::optional<Frame> receive(Millis longest = {});

  // For a caller that waits on many clients at once.
  const Fd& socket() const { return stream_.socket(); }
  pollfd poll_request() const { return stream_.poll_request(); }

 private:
  std::optional<Frame> receive_now();

  FrameStream stream_;
  size_t max_value_bytes_;
  std::vector<Frame> held_back_;
  State state_ = State::greeting;
};

}  // namespace unisono::internal
