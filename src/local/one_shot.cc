// One-shot: every rank stages its input, and then reads what it needs from the others. That is one
// meeting for each stageful. It is the least work for every collective but all_reduce and reduce,
// where each rank reads size() times the data.
//
// Inline is the same, with the flag's spare bytes as the stage, so the data comes with the flag.
#include "local/algorithms.hpp"

namespace unisono::internal {
namespace {

// `stage_of(round, rank)` is where a rank puts its input: one slot, or one for each reader.
template <class StageOf>
[[gnu::always_inline]] inline bool one_shot_as(const Shape& shape, Team& team, const Call& call,
                                               size_t slot_bytes, const StageOf& stage_of) {
  const int me = team.rank();
  const bool per_rank = shape.in.per_rank;
  const size_t my_slot = per_rank ? me * slot_bytes : 0;
  const bool has_readers = !shape.out.root_only || call.root != me;
  const Caching caching = team.caching_for(call);

  size_t offset = 0;
  do {
    const Round round = team.next_round();
    const auto input = [&](int rank) { return window(call.in.block(rank), offset, slot_bytes); };
    for (int reader = 0; per_rank && reader < team.size(); ++reader) {
      if (reader != me) copy(input(reader), stage_of(round, me) + (reader * slot_bytes));
    }
    if (!per_rank && has_readers) copy(input(me), stage_of(round, me));

    if (!team.meet(round)) return false;

    if (shape.reduces) {
      for (int rank = 0; rank < team.size(); ++rank) {
        team.sources()[rank] = rank == me ? input(me).data() : stage_of(round, rank) + my_slot;
      }
      const Bytes out = window(call.out.block(me), offset, slot_bytes);
      const Destination to{out.data(), caching};
      reduce(call.dtype, call.op, team.sources(), {&to, 1}, count_of(out.size(), call.dtype));
    } else {
      copy_own(call, me, offset, slot_bytes, caching);
      for (int rank = 0; rank < team.size(); ++rank) {
        if (rank == me) continue;
        const Bytes out = window(call.destination(rank), offset, slot_bytes);
        copy({stage_of(round, rank) + my_slot, out.size()}, out.data(), caching);
      }
    }
    offset += slot_bytes;
  } while (offset < team.longest_block());
  team.prepare_next_round(slot_bytes > sizeof(Flag::payload) && !per_rank ? call.in.block_bytes
                                                                          : 0);
  return true;
}

// All-reduce gets a copy from which the compiler has dropped all that cannot apply.
template <class StageOf>
bool one_shot(Team& team, const Call& call, size_t slot_bytes, const StageOf& stage_of) {
  if (call.collective == Collective::all_reduce)
    return one_shot_as(shape_of(Collective::all_reduce), team, call, slot_bytes, stage_of);
  return one_shot_as(call.shape(), team, call, slot_bytes, stage_of);
}

}  // namespace

bool run_inline(Team& team, const Call& call) {
  const size_t slot_bytes =
      call.shape().in.per_rank ? sizeof(Flag::payload) / team.size() : sizeof(Flag::payload);
  return one_shot(team, call, slot_bytes,
                  [](const Round& round, int rank) { return round.flag(rank).payload.data(); });
}

bool run_one_shot(Team& team, const Call& call) {
  const size_t slot_bytes = call.shape().in.per_rank ? team.share_bytes() : team.stage_bytes();
  return one_shot(team, call, slot_bytes,
                  [](const Round& round, int rank) { return round.stage(rank); });
}

}  // namespace unisono::internal
