// How the ranks of one host agree on who survives a shrink.
#pragma once

#include <vector>

#include "core/gone_list.hpp"
#include "shm/member.hpp"

namespace unisono::internal {

// Publishes, for the lifetime of this object, that the rank is in shrink(). Afterwards the rank
// shows as withdrawn, and no other rank waits for it.
class ShrinkScope {
 public:
  explicit ShrinkScope(const Member& member) : member_(member) {
    member.state().delayed_since = ticks();
    publish(Shrinking::called);
  }
  ShrinkScope(const ShrinkScope&) = delete;
  ShrinkScope& operator=(const ShrinkScope&) = delete;
  ~ShrinkScope() { publish(Shrinking::withdrawn); }

 private:
  void publish(Shrinking state) const {
    member_.state().shrinking = state;
    member_.segment().header().bell.ring();
  }

  const Member& member_;
};

// For a communicator on one host: publishes the ranks that this one names as gone. Must come before
// the ShrinkScope.
void publish_gone(const Member& member, const GoneList& gone);

// For a communicator on one host: returns the ranks that form the new group, ascending. Throws if
// this rank is not one of them.
std::vector<int> agree_on_survivors(Member& member, const GoneList& gone, const Options& options);

// For a communicator across hosts. Callers that name each other as gone may elect two groups, and a
// host's file has room for only one. Throws unless `survivors` is the first to ask on this host.
void claim_host_for(const Member& member, std::span<const int> survivors);

// The two `aborted` errors of a shrink: the others formed a group without `rank`, or `rank` found
// no majority.
Error left_out_error(int rank);
Error no_majority_error(int rank, std::vector<int> absent);

}  // namespace unisono::internal
