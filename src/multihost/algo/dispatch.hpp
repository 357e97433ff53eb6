// Runs a call across hosts: its opening, and then whatever that leaves to do.
#pragma once

#include "multihost/algo/recursive_doubling.hpp"
#include "shm/mailbox.hpp"

namespace unisono::internal {

// For one thread at a time.
class NetDispatcher {
 public:
  NetDispatcher(NetContext& net, Mailbox& mailbox) : net_(net), mailbox_(mailbox), doubling_(net) {}

  // Throws a Rejection, or else the failure of the group.
  void run(const Call& call);
  // Thread-safe.
  Algorithm last_algorithm() const { return algorithm_; }

 private:
  void attempt(const Call& call);

  NetContext& net_;
  Mailbox& mailbox_;
  RecursiveDoubling doubling_;
  std::atomic<Algorithm> algorithm_ = Algorithm::automatic;
};

}  // namespace unisono::internal
