// Two-shot for a team with Levels. Each set first reduces its own inputs, inside its cache, to one
// partial result for each of its pieces of the reduction tree. So the bits are those of any other
// algorithm, and only partial results and the final one cross between caches.
//
// A chunk takes three rounds, whose stages hold the inputs, then the partial results, and then the
// slices of the result. A small call needs no third: each rank combines the partial results itself.
#include "shm/algo/algorithms.hpp"
#include "shm/algo/slicing.hpp"

namespace unisono::internal {

bool run_in_two_levels(Team& team, const Levels& levels, const Call& call) {
  constexpr size_t kMostCombinedByEach = 8 << 10;
  const int me = team.rank();
  const Partition& sets = levels.sets();
  const std::vector<int>& members = sets.ranks_in(levels.own_set());
  const auto place_in_set = static_cast<int>(std::ranges::find(members, me) - members.begin());
  const Reducer reducer{call.dtype, call.op, team.size()};
  const size_t element = size_of(call.dtype);
  const size_t growth = size_of(accumulator_of(call.dtype)) / element;
  const ConstBytes in = call.in.block(me);
  const Bytes out = call.out.block(me);
  const bool is_small = in.size() * growth <= kSmallStageBytes;
  const auto stage = [&](const Round& round, int rank) {
    return is_small ? team.small_stage(round, rank) : round.stage(rank);
  };

  size_t offset = 0;
  do {
    const ConstBytes chunk = window(in, offset, team.stage_bytes() / growth);
    const Bytes result = window(out, offset, chunk.size());
    offset += chunk.size();
    const Round inputs = team.next_round();
    copy(chunk, stage(inputs, me));
    if (!team.meet(inputs)) return false;

    const Round partials = team.next_round();
    const Slicing in_set(0, chunk.size(), static_cast<int>(members.size()));
    const size_t first = in_set.offset(place_in_set) / element;
    for (const int index : sets.pieces_in(levels.own_set())) {
      const Subtree piece = sets.pieces()[index];
      for (int at = 0; at < piece.count; ++at) team.sources()[at] = stage(inputs, piece.first + at);
      reducer.fold(levels.leaves().subspan(piece.first, piece.count),
                   team.sources().first(piece.count), first, in_set.length(place_in_set) / element,
                   stage(partials, piece.first) + (first * size_of(reducer.type_of(piece))));
    }
    team.synchronise(partials);

    const auto sources = team.sources().first(sets.pieces().size());
    for (size_t index = 0; index < sources.size(); ++index)
      sources[index] = stage(partials, sets.pieces()[index].first);
    if (in.size() * growth * sources.size() <= kMostCombinedByEach) {
      reducer.fold(sets.pieces(), sources, 0, result.size() / element, result.data());
      return true;
    }

    const Round results = team.next_round();
    const Slicing slices(0, chunk.size(), team.size());
    reducer.fold(sets.pieces(), sources, slices.offset(me) / element, slices.length(me) / element,
                 stage(results, me));
    team.synchronise(results);
    for (int owner = 0; owner < team.size(); ++owner) {
      const Bytes slice = slices.of(result, owner);
      copy({stage(results, owner), slice.size()}, slice.data(), team.caching_for(call));
    }
  } while (offset < in.size());
  return true;
}

}  // namespace unisono::internal
