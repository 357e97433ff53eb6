// Runs Paxos on one rank during a shrink. The rank waits for the decided list of survivors, and
// acts as the proposer whenever no lower rank does.
#pragma once

#include <map>
#include <span>
#include <string>

#include "multihost/fault/acceptor.hpp"
#include "shm/member.hpp"

namespace unisono::internal {

// Returns each survivor's new contact, keyed by its old rank. Throws unless this rank is a
// survivor.
std::map<int, std::string> elect_survivors(const Member& member, Acceptor& acceptor,
                                           std::span<const AcceptorAddress> addresses,
                                           const Options& options);

}  // namespace unisono::internal
