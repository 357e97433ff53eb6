// How the ranks of one host agree on who survives a shrink.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "shm/member.hpp"

namespace unisono::internal {

// While it lives, the rank's seat shows that it is in a shrink. Afterwards nobody waits for it.
class ShrinkScope {
 public:
  explicit ShrinkScope(const Member& member) : member_(member) { show(Shrinking::called); }
  ShrinkScope(const ShrinkScope&) = delete;
  ShrinkScope& operator=(const ShrinkScope&) = delete;
  ~ShrinkScope() { show(Shrinking::withdrawn); }

 private:
  void show(Shrinking state) const {
    member_.state().shrinking = state;
    member_.segment().header().bell.ring();
  }

  const Member& member_;
};

// For a communicator on one host: the ranks of the new group, ascending. It throws unless this rank
// is one of them.
std::vector<int> agree_on_survivors(Member& member, const Options& options);

// The two ways for a shrink to end in `aborted`.
Error left_out(int rank);
Error no_majority(int rank, std::vector<int> absent);

}  // namespace unisono::internal
