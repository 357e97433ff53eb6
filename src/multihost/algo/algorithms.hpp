// The ways to run a call across hosts.
#pragma once

#include "multihost/algo/recursive_doubling.hpp"
#include "shm/mailbox.hpp"

namespace unisono::internal {

// Chooses one and runs it. Throws a Rejection, or else the failure of the group.
Algorithm run_across_hosts(NetContext& net, RecursiveDoubling& doubling, Mailbox& mailbox,
                           const Call& call);

// Whether each block is for one rank, so that a host has nothing to combine or to share.
inline bool is_personal(const Call& call) {
  return !call.shape().reduces && call.collective != Collective::broadcast &&
         (call.shape().in.per_rank || call.shape().out.root_only ||
          call.collective == Collective::permute);
}

// These two are for a call that is too large for recursive doubling. The ranks have found that they
// agree on it, and `longest` is the longest block of any, in bytes. The first takes the calls that
// is_personal() picks.
void run_pairwise(const NetContext& net, Mailbox& mailbox, const Call& call, size_t longest);

// Any other call.
void run_pipeline(NetContext& net, const Call& call, size_t longest);

}  // namespace unisono::internal
