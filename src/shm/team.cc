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

void Team::patrol(const Round& round, std::optional<Patience>& patience) {
  if (!patience) patience.emplace(rank_, timeout_, member_.options().warn_after);
  member_.note_delay();
  const auto ranks_where = [&](const auto& holds) {
    std::vector<int> ranks;
    for (int seat = 0; seat < size_; ++seat) {
      if (holds(seat)) ranks.push_back(member_.rank_of(seat));
    }
    return ranks;
  };
  const auto absent = [&] {
    return ranks_where([&](int seat) { return !round.has_arrived(seat); });
  };

  // If the round is still open after a rank has gone, that rank cannot have finished it.
  member_.check_lifelines_in_turn();
  const std::vector<int> gone =
      ranks_where([&](int seat) { return member_.is_gone(member_.rank_of(seat)); });
  if (!gone.empty() && !absent().empty()) return member_.fail(member_.loss(call_name(), gone));

  member_.poll_interrupt();
  const auto late = patience->check([&] { return member_.absence(call_name(), absent()); });
  if (late) member_.fail(*late);
}

}  // namespace unisono::internal
