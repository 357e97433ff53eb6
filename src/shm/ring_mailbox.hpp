// The Mailbox of a Member: rings to the ranks of its host, and the network to the others.
#pragma once

#include "p2p/mailbox.hpp"
#include "shm/member.hpp"
#include "shm/ring_channel.hpp"

namespace unisono::internal {

// Thread-safe. See Transfers for the contracts of the methods of the same names.
class RingMailbox final : public Mailbox {
 public:
  explicit RingMailbox(Member& member);

  // Only for a group on one host.
  bool complete_at_once(const Transfer& transfer);
  void progress(FunctionRef<bool()> done, FunctionRef<void()> before_sleep);

 private:
  Channel& open_channel(int rank) override;

  bool send_at_once(const Transfer& send, RingChannel& ring);
  bool receive_at_once(const Transfer& receive, RingChannel& ring);

  Member& member_;
  std::vector<RingChannel> rings_;  // by local rank
};

}  // namespace unisono::internal
