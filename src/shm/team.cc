// The first meeting of a call, which compares the ranks' arguments, and the check for lost peers.
#include "shm/team.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "os/cpu.hpp"
#include "shm/peer_calls.hpp"

namespace unisono::internal {

Team::Team(Member& member, Diagnosis diagnosis)
    : member_(member),
      segment_(member.segment()),
      bell_(segment_.header().bell),
      rank_(member.local_rank()),
      size_(member.local_size()),
      share_bytes_(stage_bytes() / size_ / kCacheLine * kCacheLine),
      stream_from_(caches().last_level_bytes / std::min<size_t>(size_, caches().last_level_cpus) /
                   2),
      sequence_(segment_.spec().first_sequence),
      pair_buffers_(segment_),
      diagnosis_(diagnosis) {}

void Team::start() {
  workers_ = Workers(member_.options(), member_.own_cores());
  // A rank that was lost as the group formed has published nothing, but ends the first call anyway.
  std::vector<int> caches(size_);
  for (int rank = 0; rank < size_; ++rank) caches[rank] = segment_.state_of(rank).cache;
  if (auto levels = Levels::find(caches, rank_))
    levels_ = std::make_unique<Levels>(std::move(*levels));
}

bool Team::meet_first(const Round& round) {
  const Call& call = *std::exchange(proposed_, nullptr);
  return meet_first(round, call, Signature::of(call, last_algorithm()), call.block_bytes());
}

bool Team::compare_in_detail(Round round, const Call& call) {
  return compare_first_flags(*this, round, call);
}

void Team::wait(const Round& round, FunctionRef<bool()> ready, FunctionRef<void()> before_sleep) {
  member_.wait(
      bell_, timeout_, ready,
      [&] {
        before_sleep();
        check_peers(round);
      },
      [&] { return member_.absence(call_name(), absent_from(round)); });
}

void Team::wait_for_all(Round round) {
  int next = 0;
  const auto all_arrived = [&] {
    while (next < size_ && round.has_arrived(next)) ++next;
    return next == size_;
  };
  wait(round, all_arrived, [] {});
}

CallSummary Team::meet_in_two_levels(Round round) {
  const std::optional<CallSummary> all = levels_->meet(
      segment_, round.sequence(), [&](FunctionRef<bool()> ready, FunctionRef<void()> before_sleep) {
        wait(round, ready, before_sleep);
      });
  if (!all) throw_failure();
  return *all;
}

// Two levels are there so that no rank reads all flags. So a rank looks only in some calls, chosen
// so that they do not follow the program's own period.
void Team::sample_last_arrival(Round round) {
  constexpr uint64_t kOneIn = 16;
  if (scramble(calls_) % kOneIn != 0) return;
  for (int rank = 0; rank < size_; ++rank) {
    if (rank != rank_ && !round.has_arrived(rank)) return;
  }
  count_last_arrival(kOneIn);
}

void Team::throw_failure() const { throw member_.failure(); }

std::vector<int> Team::absent_from(const Round& round) const {
  std::vector<int> ranks;
  for (int local = 0; local < size_; ++local) {
    if (!round.has_arrived(local)) ranks.push_back(member_.rank_of(local));
  }
  return ranks;
}

// Throws if a rank has gone and the round is incomplete. The departures are read first: if the
// round is still incomplete after a rank has gone, that rank cannot have finished the round.
void Team::check_peers(const Round& round) const {
  std::vector<int> gone;
  for (int local = 0; local < size_; ++local) {
    if (member_.is_gone(member_.rank_of(local))) gone.push_back(member_.rank_of(local));
  }
  if (!gone.empty() && !absent_from(round).empty()) throw member_.loss(call_name(), gone);
}

}  // namespace unisono::internal
