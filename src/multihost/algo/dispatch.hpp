// Runs a call across hosts: its opening, and then whatever that leaves to do.
#pragma once

#include "multihost/algo/recursive_doubling.hpp"
#include "shm/mailbox.hpp"

namespace unisono::internal {

// For one thread at a time.
class Runner {
 public:
  Runner(Relay& relay, Mailbox& mailbox) : relay_(relay), mailbox_(mailbox), opening_(relay) {}

  // Throws a Rejection, or else the failure of the group.
  void run(const Call& call);
  // Thread-safe.
  Algorithm last_algorithm() const { return algorithm_; }

 private:
  void attempt(const Call& call);

  Relay& relay_;
  Mailbox& mailbox_;
  Opening opening_;
  std::atomic<Algorithm> algorithm_ = Algorithm::automatic;
};

}  // namespace unisono::internal
