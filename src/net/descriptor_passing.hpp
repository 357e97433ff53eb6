// Passing a descriptor, such as that of shared memory, to other processes of this host.
//
// Nothing here blocks. Each receiver opens an Inbox and publishes the inbox's token, the sender
// calls deliver(), and each receiver calls collect(). The ranks must synchronise between these
// steps by other means.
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

// Does nothing if the inbox's process has died. The ranks' next synchronisation reports that death.
void deliver(const JoinToken& inbox, const Fd& descriptor);

// Throws `system` if `descriptor` is empty. The kernel drops a passed descriptor if the receiver is
// at its limit of open files.
void require_delivered(const Fd& descriptor);

}  // namespace unisono::internal
