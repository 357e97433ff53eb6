// Sockets between the processes of one host. Their names are abstract, so they leave no files, and
// both ends check that the other runs as the same user.
#pragma once

#include "core/token.hpp"
#include "net/socket.hpp"

namespace unisono::internal {

// The name of a Unix socket, which anyone on the host can list, and the secret that its clients
// must show.
struct JoinToken {
  static JoinToken create() { return {random_token(), random_token()}; }

  Token name = {};
  Token secret = {};
};

// Empty if another socket has the name.
Fd listen_at(const Token& name);

// Tries once, and does not wait. Throws `system` if the socket is another user's.
Connection connect_to(const Token& name);

}  // namespace unisono::internal
