// Handing a descriptor to ranks that already share a group. Nothing here waits: the group's rounds
// go between opening an inbox, delivering to it and collecting from it.
#pragma once

#include "net/unix_socket.hpp"

namespace unisono::internal {

class Inbox {
 public:
  Inbox() : token_(JoinToken::create()), listener_(listen_at(token_.name)) {}

  const JoinToken& token() const { return token_; }

  // What was delivered, or nothing.
  Fd collect() const;

 private:
  JoinToken token_;
  Fd listener_;
};

// Does nothing if the inbox's process has died, which the next round will show.
void deliver(const JoinToken& inbox, const Fd& parcel);

}  // namespace unisono::internal
