// Passing a descriptor, such as that of shared memory, to other processes of this host.
//
// Nothing here waits. Each receiver opens an Inbox and publishes its token, the sender calls
// deliver(), and the receivers collect. The ranks synchronise between those steps by other means.
#pragma once

#include "net/unix_socket.hpp"

namespace unisono::internal {

class Inbox {
 public:
  Inbox() : token_(JoinToken::create()), listener_(listen_at(token_.name)) {}

  const JoinToken& token() const { return token_; }

  // The descriptor that was delivered, or an empty one.
  Fd collect() const;

 private:
  JoinToken token_;
  Fd listener_;
};

// Does nothing if the inbox's process has died, which the next synchronisation will show.
void deliver(const JoinToken& inbox, const Fd& descriptor);

// Throws `system` if `descriptor` is empty. The kernel drops one for which the receiver has no
// room.
void require_delivered(const Fd& descriptor);

}  // namespace unisono::internal
