// The ways to run a call.
#pragma once

#include <algorithm>

#include "core/call.hpp"
#include "shm/team.hpp"

namespace unisono::internal {

// Chooses one and runs it. Throws a Rejection, or else the failure of the group.
void run_call(Team& team, const Call& call);

// Each of the four proposes itself, so that last_algorithm() names the code that ran. It returns
// false, having touched no output, if another rank proposed another.

// Any call whose input fits a flag.
bool run_inline(Team& team, const Call& call);

// Any call.
bool run_one_shot(Team& team, const Call& call);

// all_reduce and reduce.
bool run_two_shot(Team& team, const Call& call);

// Any call whose buffers the peers can reach, and that overwrites nothing it sends.
bool run_direct(Team& team, const Call& call);

// After a failure: returns once no thread of this process can touch the buffers of our call.
void await_peer_access(const Team& team);

// What this rank proposes.
Algorithm choose_algorithm(const Team& team, const Call& call);

// What all ranks run if their proposals differ.
Algorithm common_algorithm(const Call& call);

// What a rank does by itself, whatever the algorithm, to the bytes [offset, offset + length) of
// each block of a collective that does not reduce.
inline void copy_own(const Call& call, int rank, size_t offset, size_t length, Caching caching) {
  const Bytes own = window(call.destination(rank), offset, length);
  copy(window(call.in.block(rank), offset, own.size()), own.data(), caching);
  if (call.collective == Collective::permute && !call.source) {
    std::ranges::fill(window(call.out.block(rank), offset, length), std::byte{0});
  }
}

}  // namespace unisono::internal
