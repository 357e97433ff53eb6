// The ways to run a call that was too large for its opening. The ranks agree on it, and `longest`
// is the longest block of any, in bytes.
#pragma once

#include "multihost/algo/net_context.hpp"
#include "shm/mailbox.hpp"

namespace unisono::internal {

// Whether each block is for one rank, so that a host has nothing to combine or to share.
inline bool is_personal(const Call& call) {
  return !call.shape().reduces && call.collective != Collective::broadcast &&
         (call.shape().in.per_rank || call.shape().out.root_only ||
          call.collective == Collective::permute);
}

void run_pairwise(const NetContext& net, Mailbox& mailbox, const Call& call, size_t longest);

// Any other call.
void run_pipeline(NetContext& net, const Call& call, size_t longest);

}  // namespace unisono::internal
