// The sockets over which shared memory is handed to other processes. Their names are abstract, so
// they leave no files, and only the same user gets an answer.
#pragma once

#include <optional>
#include <span>
#include <type_traits>

#include "core/call.hpp"
#include "core/token.hpp"
#include "os/handles.hpp"

namespace unisono::internal {

// Where a listener is, which anyone may learn, and the secret that its callers must show.
struct JoinToken {
  static JoinToken create() { return {random_token(), random_token()}; }

  Token name = {};
  Token secret = {};
};

// Throws `invalid_argument` if the name is taken.
Fd listen_at(const Token& name);

// Nothing if nobody listens there, or has no room for us now.
Fd call_at(const Token& name);

// The next caller that runs as our user, if one waits.
Fd accept_own_user(const Fd& listener);

// None of these waits. False if the peer has gone.
bool send_bytes(const Fd& socket, ConstBytes message, const Fd& attached);

enum class Reception { nothing_yet, whole, broken };

// A message of another length is `broken`.
Reception receive_bytes(const Fd& socket, Bytes message, Fd* attached);

// A process that is out of descriptors gets a message without its attachment.
void require_delivered(const Fd& attached);

template <class Message>
  requires std::is_trivially_copyable_v<Message>
bool send_message(const Fd& socket, const Message& message, const Fd& attached = {}) {
  return send_bytes(socket, std::as_bytes(std::span(&message, 1)), attached);
}

template <class Message>
  requires std::is_trivially_copyable_v<Message>
Reception receive_message(const Fd& socket, Message& message, Fd* attached = nullptr) {
  return receive_bytes(socket, std::as_writable_bytes(std::span(&message, 1)), attached);
}

}  // namespace unisono::internal
