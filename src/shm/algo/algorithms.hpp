// The algorithms that run a collective on one host, and the choice among them.
#pragma once

#include <algorithm>

#include "core/call.hpp"
#include "core/plan.hpp"
#include "shm/team.hpp"

namespace unisono::internal {

// Chooses an algorithm and runs the call. Throws a Rejection if the arguments are bad or differ
// between ranks, and the group's failure for any other error.
// `failures` is as in fall_back().
void run_call(Team& team, const Call& call, int failures = 0);

// If the call of `plan` fits in the flags, gives the plan a short cut, and returns true. That is
// run_inline() with everything worked out that does not depend on the buffers.
bool prepare_plan(Team& team, Plan& plan);
// Call this on any exception from the middle of a call. Rethrows it as run_call() does.
[[noreturn]] void end_failed_call(Team& team);

// Each of the four algorithms calls Team::propose() itself, so that last_algorithm() names the code
// that really ran. Each returns false, without having written any output, if another rank proposed
// a different algorithm.

// Only one-shot and two-shot run a custom op.

// Runs any call whose input fits in Flag::payload.
bool run_inline(Team& team, const Call& call);

// Runs any call.
bool run_one_shot(Team& team, const Call& call);

// Runs all_reduce and reduce.
bool run_two_shot(Team& team, const Call& call);
// The form that two-shot takes in a team with two levels.
bool run_in_two_levels(Team& team, const Levels& levels, const Call& call);

// Runs any call whose buffers the peers can access, unless an output overwrites an input that
// another rank needs.
bool run_direct(Team& team, const Call& call);

// After a failure: waits until no other rank in this process can still access this rank's buffers.
void await_peer_access(const Team& team);

// The algorithm that this rank proposes. Another rank may choose differently.
Algorithm choose_algorithm(const Team& team, const Call& call);

// The next proposal, after the ranks' proposals have differed `failures` times. The second of these
// is the same on all ranks.
Algorithm fall_back(const Team& team, const Call& call, int failures);
// Call this when `algorithm` has run `call`. It guides the choice for later calls.
void remember_choice(Team& team, const Call& call, Algorithm algorithm);

// The local part of a collective that does not reduce, which is the same in every algorithm. Copies
// this rank's own block, or zeroes the output of a permute that has no source. Covers the bytes
// [offset, offset + length) of the block.
inline void copy_own(const Team& team, const Call& call, size_t offset, size_t length,
                     Caching caching) {
  const int rank = team.rank();
  const Bytes own = window(call.destination(rank), offset, length);
  team.workers().copy(window(call.in.block(rank), offset, own.size()), own.data(), caching);
  if (call.collective == Collective::permute && !call.source) {
    std::ranges::fill(window(call.out.block(rank), offset, length), std::byte{0});
  }
}

}  // namespace unisono::internal
