// Checks that all ranks made the same call, and reports a mismatch on every rank if they did not.
#pragma once

#include "shm/peer_calls.hpp"

namespace unisono::internal {

// The Team::Diagnosis of the CPU backend.
bool check_calls_match(const Team& team, PeerCalls& peers, const Call& call);

}  // namespace unisono::internal
