// The hello handshake and the receive loop of a Client.
#include "net/client.hpp"

#include <utility>

namespace unisono::internal {

Client::Client(Fd socket, const std::string& token, size_t max_value_bytes)
    : stream_(std::move(socket)), max_value_bytes_(max_value_bytes) {
  stream_.queue({Frame::Kind::hello, token});
}

void Client::send(Frame frame) {
  if (state_ != State::open) return held_back_.push_back(std::move(frame));
  stream_.queue(frame);
  stream_.flush();
}

std::optional<Frame> Client::receive(Millis longest) {
  for (Deadline idle(longest);;) {
    if (std::optional<Frame> frame = receive_now(); frame || has_ended()) return frame;
    pollfd watched = poll_request();
    if (poll_for({&watched, 1}, idle.left(std::chrono::minutes(1)))) {
      idle.restart();
    } else if (idle.expired()) {
      return std::nullopt;
    }
  }
}

std::optional<Frame> Client::receive_now() {
  if (has_ended()) return std::nullopt;
  stream_.flush();
  std::optional<Frame> frame = stream_.receive(max_value_bytes_);
  if (stream_.broken()) state_ = State::closed;
  if (!frame || state_ != State::greeting) return frame;
  state_ = frame->kind == Frame::Kind::reply ? State::open : State::denied;
  for (Frame& held : std::exchange(held_back_, {})) send(std::move(held));
  return std::nullopt;
}

}  // namespace unisono::internal
