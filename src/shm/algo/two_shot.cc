// Two-shot: a reduce-scatter and then an all-gather, chunk by chunk. Each rank owns one slice of
// every chunk and reduces that slice from all inputs, and the other ranks collect the result. A
// rank moves about twice the data, however many ranks there are.
//
// Slot r of a stage holds the input for owner r, which overwrites the slot with the result. Having
// just read those cache lines, the owner gets them for writing cheaply. A rank collects results
// only from its own stage, so one meeting serves both the second shot of one chunk and the first
// shot of the next.
#include "shm/algo/algorithms.hpp"
#include "shm/algo/slicing.hpp"

namespace unisono::internal {

bool run_two_shot(Team& team, const Call& call) {
  team.propose(call, Algorithm::two_shot);
  if (team.levels() != nullptr && call.custom == nullptr)
    return run_in_two_levels(team, *team.levels(), call);
  const Workers& workers = team.workers();
  const int me = team.rank();
  const ConstBytes in = call.in.block(me);
  const Bytes out = call.out.block(me);
  const Caching caching = team.caching_for(call);
  const bool is_small = team.is_large() && in.size() <= kSmallStageBytes;
  const size_t unit = call.custom != nullptr ? call.custom->element_bytes : kCacheLine;
  const size_t share_bytes = call.whole_elements(team.share_bytes());
  const size_t slot_bytes =
      is_small ? Slicing(0, in.size(), team.size(), unit).length(0) : share_bytes;
  const size_t chunk_bytes = share_bytes * team.size();
  const auto wants_result = [&](int rank) {
    return !call.shape().out.root_only || rank == call.root;
  };

  Slicing previous(0, 0, team.size());
  const std::byte* previous_stage = nullptr;
  for (size_t offset = 0;; offset += chunk_bytes) {
    const Round round = team.next_round();
    const Slicing chunk(offset, window(in, offset, chunk_bytes).size(), team.size(), unit);
    const auto slot = [&](int rank, int owner) {
      return (is_small ? team.small_stage(round, rank) : round.stage(rank)) + (owner * slot_bytes);
    };
    for (int owner = 0; owner < team.size(); ++owner) {
      if (owner != me) workers.copy(chunk.of(in, owner), slot(me, owner));
    }

    if (!team.meet(round)) return false;

    for (int owner = 0; owner < team.size(); ++owner) {
      const Bytes result = previous.of(out, owner);
      if (owner == me || result.empty() || previous_stage == nullptr) continue;
      workers.copy({previous_stage + (owner * slot_bytes), result.size()}, result.data(), caching);
    }
    if (offset >= in.size()) return true;

    size_t wanted = 0;
    if (wants_result(me)) team.destinations()[wanted++] = {chunk.of(out, me).data(), caching};
    for (int rank = 0; rank < team.size(); ++rank) {
      team.sources()[rank] = rank == me ? chunk.of(in, me).data() : slot(rank, me);
      if (rank != me && wants_result(rank)) team.destinations()[wanted++] = {slot(rank, me)};
    }
    workers.reduce(call, team.sources(), team.destinations().first(wanted), chunk.length(me));
    previous = chunk;
    previous_stage = slot(me, 0);
  }
}

}  // namespace unisono::internal
