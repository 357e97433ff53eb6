// Non-blocking sockets of any family. A forked child keeps none of them open.
#pragma once

#include <poll.h>

#include <span>
#include <string>

#include "core/deadline.hpp"
#include "core/errors.hpp"
#include "os/handles.hpp"

namespace unisono::internal {

// The result of one try at connecting.
struct Connection {
  Fd socket;                // empty if the try failed
  bool is_refused = false;  // nobody listens there, as opposed to no answer or no route
  std::string why = {};     // the failure, for a message
};

// Whether an errno value means that this process has run out of descriptors or memory.
bool is_shortage(int number);

// The error for such a value, with the limit to raise.
Error shortage_error(int number = errno);

// Returns an empty Fd, with errno set, on failure.
Fd open_socket(int family, int type);

// Whether any descriptor became ready within `longest`. A signal ends the wait early.
bool poll_for(std::span<pollfd> watched, Millis longest);

// Waits until `fd` has `events`, an error or a hang-up. Returns false if the deadline passes first.
bool await_socket(const Fd& fd, short events, const Deadline& deadline);

// Accepts the next client, or returns an empty Fd if none is waiting. Throws if the process is out
// of descriptors. On a Unix socket, clients that run as another user are dropped.
Fd accept_client(const Fd& listener);

// Whether the peer of a Unix socket runs as another user. Always false for TCP, which has no peer
// credentials.
bool is_other_user(const Fd& socket);

// Makes TCP send small frames at once. It has no effect on a Unix socket.
void disable_nagle(const Fd& socket);

}  // namespace unisono::internal
