// Unix sockets between the processes of one host. The names are in Linux's abstract namespace, so
// they leave no files. Each end checks that the other runs as the same user.
#pragma once

#include "core/token.hpp"
#include "net/socket.hpp"

namespace unisono::internal {

// What a client needs to join a Unix socket: the socket's name, which anyone on the host can list,
// and a secret that the client must know.
struct JoinToken {
  static JoinToken create() { return {random_token(), random_token()}; }

  Token name = {};
  Token secret = {};
};

// Returns an empty Fd if another socket has the name.
Fd listen_at(const Token& name);

struct LocalDial {
  Fd socket;                // empty if the try failed
  bool is_refused = false;  // nobody listens there, as opposed to a full queue
};

// Makes one attempt, without blocking. Throws `system` if the socket belongs to another user.
LocalDial connect_to(const Token& name);

}  // namespace unisono::internal
