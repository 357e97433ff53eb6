// Runs Paxos on one rank during a shrink. The rank waits for the decided list of survivors, and
// acts as the proposer whenever no lower rank does.
#pragma once

#include <map>
#include <string>

#include "elastic/acceptor.hpp"
#include "elastic/request_broadcast.hpp"
#include "multihost/fault/failure_detector.hpp"

namespace unisono::internal {

// Returns each survivor's new contact, keyed by its old rank. Throws unless this rank is a
// survivor.
std::map<int, std::string> elect_survivors(Member& member, FailureDetector& detector,
                                           Acceptor& acceptor, Acceptors acceptors,
                                           const Options& options);

}  // namespace unisono::internal
