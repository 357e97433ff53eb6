// The meeting of a large team whose ranks fall into sets that each share a last-level cache.
//
// If every rank polled every flag, most of those cache lines would cross between caches. Instead,
// each set's leader polls its members' flags, and then raises a flag for the set. The leaders poll
// those, and then release their members with a third flag. Only the sets' flags cross.
//
// That is only a faster way to learn that all ranks have raised their own flags. A rank that is
// about to sleep, or that sees a sleeper, reads all of those flags as in a small team. So nobody
// depends on a leader that is asleep or has died.
#pragma once

#include <optional>
#include <vector>

#include "reduce/partition.hpp"
#include "shm/member.hpp"

namespace unisono::internal {

class Levels {
 public:
  // `caches` has each local rank's RankState::cache. Returns nothing if two levels would not pay.
  static std::optional<Levels> find(std::span<const int> caches, int rank);

  const Partition& sets() const { return sets_; }
  int own_set() const { return sets_.set_of(rank_); }
  // The ranks whose flag of this kind the rank polls.
  const std::vector<int>& polled(FlagKind kind) const {
    return polled_.at(static_cast<size_t>(kind));
  }
  // Every rank, as a subtree of its own.
  std::span<const Subtree> leaves() const { return leaves_; }

  // Raises this rank's flag, and calls `wait(ready, before_sleep)`. Returns nothing if some ranks
  // are then still missing. The summary has a meaning only in a call's first round.
  using Wait = FunctionRef<void(FunctionRef<bool()>, FunctionRef<void()>)>;
  std::optional<CallSummary> meet(const Segment& segment, uint64_t sequence, Wait wait) const;

 private:
  Levels(Partition sets, int rank);

  Partition sets_;
  int rank_;
  std::array<std::vector<int>, 3> polled_;
  std::vector<int> everyone_;
  std::vector<Subtree> leaves_;
};

}  // namespace unisono::internal
