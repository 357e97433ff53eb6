// The algorithms that run a collective across hosts.
#pragma once

#include "multihost/algo/recursive_doubling.hpp"
#include "shm/ring_mailbox.hpp"

namespace unisono::internal {

// Chooses an algorithm and runs it. Throws a Rejection, or else the group's failure.
void run_across_hosts(NetContext& net, RecursiveDoubling& doubling, RingMailbox& mailbox,
                      const Call& call);

// Whether each block goes from one rank to one rank, so that a host has nothing to reduce or to
// share among its ranks.
inline bool is_pairwise(const Call& call) {
  return !call.shape().reduces && call.collective != Collective::broadcast &&
         (call.shape().in.per_rank || call.shape().out.root_only ||
          call.collective == Collective::permute);
}

// run_pairwise() and run_pipeline() take the calls that are too large for recursive doubling, after
// the ranks have checked that their calls match. `longest` is the longest block of any rank, in
// bytes.
//
// run_pairwise() is for the calls for which is_pairwise() holds.
void run_pairwise(NetContext& net, RingMailbox& mailbox, const Call& call, size_t longest);

// run_pipeline() is for all other calls.
void run_pipeline(NetContext& net, const Call& call, size_t longest);

}  // namespace unisono::internal
