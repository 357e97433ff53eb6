// Decides whether a team has two levels, and runs its meetings.
#include "shm/levels.hpp"

#include <cstring>

namespace unisono::internal {
namespace {

// Collects the flags of one kind that some ranks raise in one round.
class FlagPoll {
 public:
  FlagPoll(const Segment& segment, uint64_t sequence, FlagKind kind, std::span<const int> ranks)
      : segment_(segment), sequence_(sequence), kind_(kind), left_(ranks) {}

  bool is_complete() {
    for (; !left_.empty(); left_ = left_.subspan(1)) {
      const Flag& flag = segment_.flag(left_[0], sequence_ % 2, kind_);
      // Acquire: pairs with the releases in Levels::meet().
      if (flag.sequence.load(std::memory_order_acquire) != sequence_) return false;
      CallSummary next = CallSummary::of(flag);
      if (kind_ != FlagKind::own) std::memcpy(&next, flag.payload.data(), sizeof(next));
      summary_ ? summary_->add(next) : void(summary_ = next);
    }
    return true;
  }

  const CallSummary& summary() const { return summary_.value(); }

 private:
  const Segment& segment_;
  uint64_t sequence_;
  FlagKind kind_;
  std::span<const int> left_;
  std::optional<CallSummary> summary_;
};

}  // namespace

std::optional<Levels> Levels::find(std::span<const int> caches, int rank) {
  if (std::ssize(caches) <= kMostInSmallTeam || std::ranges::min(caches) < 0) return std::nullopt;
  Partition sets(caches);
  if (sets.sets() == 1 || 2 * sets.sets() > sets.ranks()) return std::nullopt;
  return Levels(std::move(sets), rank);
}

Levels::Levels(Partition sets, int rank) : sets_(std::move(sets)), rank_(rank) {
  auto& [own, set, release] = polled_;
  const int leader = sets_.leader_of(own_set());
  if (rank == leader) {
    own = sets_.ranks_in(own_set());
    for (int other = 0; other < sets_.sets(); ++other) set.push_back(sets_.leader_of(other));
  } else {
    release = {leader};
  }
  for (int other = 0; other < sets_.ranks(); ++other) {
    everyone_.push_back(other);
    leaves_.push_back({other, 1});
  }
}

std::optional<CallSummary> Levels::meet(const Segment& segment, uint64_t sequence,
                                        Wait wait) const {
  const auto raise = [&](FlagKind kind, const CallSummary* summary) {
    Flag& flag = segment.flag(rank_, sequence % 2, kind);
    if (summary != nullptr) std::memcpy(flag.payload.data(), summary, sizeof(*summary));
    // Release: publishes the flag, the stage and all that this rank has acquired.
    flag.sequence.store(sequence, std::memory_order_release);
  };
  const bool leads = polled(FlagKind::release).empty();
  const FlagKind last_kind = leads ? FlagKind::set : FlagKind::release;
  FlagPoll members(segment, sequence, FlagKind::own, polled(FlagKind::own));
  FlagPoll last(segment, sequence, last_kind, polled(last_kind));
  FlagPoll everyone(segment, sequence, FlagKind::own, everyone_);
  Doorbell& bell = segment.header().bell;

  raise(FlagKind::own, nullptr);
  bool reads_all = bell.is_armed();
  bool owes_set_flag = leads;
  const auto raise_set_flag = [&] {
    if (owes_set_flag && members.is_complete()) {
      raise(FlagKind::set, &members.summary());
      owes_set_flag = false;
    }
  };
  const auto ready = [&] {
    raise_set_flag();
    return last.is_complete() || (reads_all && everyone.is_complete());
  };
  wait(ready, [&] { reads_all = true; });

  const bool is_released = last.is_complete();
  if (!is_released && !everyone.is_complete()) return std::nullopt;
  const CallSummary& summary = (is_released ? last : everyone).summary();
  raise_set_flag();
  if (leads) raise(FlagKind::release, &summary);
  bell.ring();
  return summary;
}

}  // namespace unisono::internal
