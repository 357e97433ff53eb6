// Forwards frames between the bootstrap root and the other ranks of this host.
#include "bootstrap/relay.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "net/wire.hpp"
#include "shm/layout.hpp"

namespace unisono::internal {

Token BootstrapRelay::socket_name(const JoinToken& root) {
  return digest("relay\n" + to_hex(root.name));
}

BootstrapRelay::BootstrapRelay(Fd socket, const Credentials& credentials, int rank,
                               FrameStream& root)
    : rank_(rank), root_(root), listener_(*this, kMaxBootstrapBytes) {
  listener_.listen(std::move(socket), credentials);
}

std::optional<Frame> BootstrapRelay::receive(Millis longest) {
  if (std::optional<Frame> own = read_from_root()) return own;
  const auto shortage = caught([&] { listener_.poll(longest, root_.connection().socket()); });
  if (shortage) listener_.stop_listening();
  // Before the welcome there is nobody to tell, and the host's other ranks can find another relay.
  if (shortage && is_welcome_) throw Error(*shortage);

  // While the root waits for a rank behind the relay, it must know which of the two is late.
  const auto is_awaited = [](const auto& entry) { return !entry.second; };
  if (is_welcome_ && next_heartbeat_.expired() && std::ranges::any_of(has_reported_, is_awaited)) {
    root_.send(frame_of(BootstrapMessage::heartbeat));
    next_heartbeat_.restart();
  }
  return read_from_root();
}

void BootstrapRelay::fail(const Error& error) {
  listener_.stop_listening();
  if (!is_welcome_) return;
  const Frame news = frame_of(BootstrapMessage::failure, encode(PackedError(error)));
  for (const auto& [client, has_reported] : has_reported_) send_to_rank(client, news);
}

std::optional<Frame> BootstrapRelay::read_from_root() {
  while (std::optional<Frame> frame = root_.receive()) {
    const auto message = static_cast<BootstrapMessage>(frame->argument);
    if (!frame->key.empty()) {
      const auto client = decode<ClientId>(frame->key);
      if (message == BootstrapMessage::answer) {
        held_answers_.push_back(std::move(*frame));
      } else {
        send_to_rank(client, std::move(*frame));
      }
      continue;
    }
    if (message == BootstrapMessage::welcome) {
      is_welcome_ = true;
      for (auto& [client, held] : std::exchange(held_for_root_, {}))
        send_to_root(client, std::move(held));
    } else if (message == BootstrapMessage::answer) {
      // All ranks have joined, and the next set-up with the same id must not reach this relay.
      listener_.stop_listening();
      for (Frame& held : std::exchange(held_answers_, {})) {
        const auto client = decode<ClientId>(held.key);
        has_reported_[client] = false;
        send_to_rank(client, std::move(held));
      }
    }
    return frame;
  }
  return std::nullopt;
}

void BootstrapRelay::on_frame(ClientId client, Frame frame) {
  const auto message = static_cast<BootstrapMessage>(frame.argument);
  has_reported_[client] |= message == BootstrapMessage::report;
  if (message == BootstrapMessage::join) allow_descriptors(4 * has_reported_.size());
  if (message == BootstrapMessage::who_is_missing)
    send_to_rank(client, frame_of(BootstrapMessage::heartbeat));
  send_to_root(client, std::move(frame));
}

void BootstrapRelay::on_close(ClientId client) {
  if (has_reported_.erase(client) != 0) send_to_root(client, frame_of(BootstrapMessage::closed));
}

void BootstrapRelay::send_to_root(ClientId client, Frame frame) {
  if (!is_welcome_) return void(held_for_root_.emplace_back(client, std::move(frame)));
  // Once the root has a rank's request, the rank cannot try again, and must know whom to blame.
  if (static_cast<BootstrapMessage>(frame.argument) == BootstrapMessage::join)
    send_to_rank(client, frame_of(BootstrapMessage::heartbeat));
  frame.key = encode(client);
  root_.send(frame);
}

void BootstrapRelay::send_to_rank(ClientId client, Frame frame) {
  frame.key = encode(rank_);
  listener_.send(client, frame);
}

}  // namespace unisono::internal
