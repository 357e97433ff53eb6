// Runs Paxos on one rank during a shrink. The rank waits for the decided list of survivors, and
// acts as the proposer whenever no lower rank does.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "elastic/acceptor.hpp"
#include "multihost/network.hpp"

namespace unisono::internal {

struct Successor {
  Endpoint endpoint;                       // this rank's
  std::vector<int> parent_ranks = {};      // of the survivors, ascending
  std::vector<std::string> contacts = {};  // their new ones
};

// Throws unless this rank is a survivor. Either way it leaves the rank's `acceptor` running, for
// the ranks that are still voting.
Successor elect_survivors(Member& member, Network& network, std::shared_ptr<Acceptor>& acceptor,
                          const GoneList& gone, const Options& options);

}  // namespace unisono::internal
