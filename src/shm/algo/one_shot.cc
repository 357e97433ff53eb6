// One-shot: every rank stages its input, meets the others, and reads what it needs from them. No
// staged algorithm does less work, except for all_reduce and reduce, where each rank reads size()
// times the data.
//
// Inline is one-shot with the input in Flag::payload, so the data arrives in the flag's cache line.
#include "shm/algo/algorithms.hpp"
#include "shm/algo/staging.hpp"

namespace unisono::internal {
namespace {

template <class Staging>
[[gnu::always_inline]] inline bool one_shot_as(const Shape& shape, Team& team, const Call& call) {
  const int me = team.rank();
  const Caching caching = team.caching_for(call);
  Staging staging(team, shape, call);
  const size_t step = call.whole_elements(staging.step());

  size_t offset = 0;
  do {
    const Round round = team.next_round();
    const auto input = [&](int rank) { return window(call.in.block(rank), offset, step); };
    staging.put(round, input);

    if (!team.meet(round)) return false;

    if (shape.reduces) {
      for (int rank = 0; rank < team.size(); ++rank) {
        team.sources()[rank] = rank == me ? input(me).data() : staging.from(round, rank);
      }
      const Bytes out = window(call.out.block(me), offset, step);
      const Destination to{out.data(), caching};
      team.workers().reduce(call, team.sources(), {&to, 1}, out.size());
    } else {
      copy_own(team, call, offset, step, caching);
      for (int rank = 0; rank < team.size(); ++rank) {
        if (rank != me)
          staging.take(round, rank, window(call.destination(rank), offset, step), caching);
      }
    }
    offset += step;
  } while (staging.advance(offset < team.longest_block()));
  return true;
}

// All-reduce gets its own inlined copy of the algorithm. The shape is a constant there, so the
// compiler drops the branches that cannot apply.
template <class Staging>
bool one_shot(Team& team, const Call& call) {
  if (call.collective == Collective::all_reduce)
    return one_shot_as<Staging>(shape_of(Collective::all_reduce), team, call);
  return one_shot_as<Staging>(call.shape(), team, call);
}

}  // namespace

bool run_inline(Team& team, const Call& call) {
  team.propose(call, Algorithm::inlined);
  return one_shot<InFlags>(team, call);
}

bool run_one_shot(Team& team, const Call& call) {
  team.propose(call, Algorithm::one_shot);
  const bool is_pairwise = call.shape().in.per_rank || team.size() <= 2;
  if (team.is_large()) {
    return is_pairwise ? one_shot<InSmallStagesOr<InPairBuffers>>(team, call)
                       : one_shot<InSmallStagesOr<InStages>>(team, call);
  }
  return is_pairwise ? one_shot<InPairBuffers>(team, call) : one_shot<InStages>(team, call);
}

}  // namespace unisono::internal
