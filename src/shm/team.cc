// The first meeting of a call, which compares the ranks' arguments, and the check for lost peers.
#include "shm/team.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "os/cpu.hpp"
#include "shm/agreement.hpp"

namespace unisono::internal {

Team::Team(Member& member)
    : member_(member),
      segment_(member.segment()),
      bell_(segment_.header().bell),
      rank_(member.local_rank()),
      size_(member.local_size()),
      share_bytes_(stage_bytes() / size_ / kCacheLine * kCacheLine),
      stream_from_(caches().last_level_bytes / std::min<size_t>(size_, caches().last_level_cpus) /
                   2),
      sequence_(segment_.spec().first_sequence),
      pair_buffers_(segment_) {}

bool Team::meet_first(const Round& round) {
  const Call& call = *std::exchange(proposed_, nullptr);
  const Signature signature = Signature::of(call, last_algorithm());
  const size_t block_bytes = call.block_bytes();
  Flag& mine = round.flag(rank_);
  mine.signature = signature;
  mine.block_bytes = block_bytes;
  mine.checksum = call.checksum;
  timeout_ = call.timeout;
  synchronise(round);

  const bool uneven = call.shape().uneven();
  bool same = call.refusal == nullptr;
  uint64_t checksum = call.checksum;
  longest_block_ = block_bytes;
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == rank_) continue;
    const Flag& theirs = round.flag(rank);
    same &= std::bit_cast<uint64_t>(theirs.signature) == std::bit_cast<uint64_t>(signature);
    same &= uneven || theirs.block_bytes == block_bytes;
    checksum += theirs.checksum;
    longest_block_ = std::max<size_t>(longest_block_, theirs.block_bytes);
  }
  if (same && checksum == 0) [[likely]] {
    return true;
  }
  return check_calls_match(*this, round, call);
}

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
