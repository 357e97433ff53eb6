// Non-blocking sockets of any family. A forked child keeps none of them open.
#pragma once

#include <poll.h>

#include <span>
#include <string>

#include "core/deadline.hpp"
#include "os/handles.hpp"

namespace unisono::internal {

// The result of one try at connecting.
struct Connection {
  Fd socket;                // empty if the try failed
  bool is_refused = false;  // nobody listens there, as opposed to no answer or no route
  std::string why = {};     // the failure, for a message
};

// Empty, with errno set, if the system refuses.
Fd open_socket(int family, int type);

// Whether any descriptor became ready within `longest`. A signal ends the wait early.
bool poll_for(std::span<pollfd> watched, Millis longest);

// Waits until `fd` has `events`, an error or an end. False if the deadline passed first.
bool await_socket(const Fd& fd, short events, const Deadline& deadline);

// The next client, or nothing if none waits. Throws if the process is out of descriptors. Clients
// of a Unix socket that run as another user are dropped.
Fd accept_client(const Fd& listener);

// Whether the peer of a Unix socket runs as another user. False for TCP, which does not tell.
bool is_other_user(const Fd& socket);

// Makes TCP send small frames at once. It has no effect on a Unix socket.
void disable_nagle(const Fd& socket);

}  // namespace unisono::internal
