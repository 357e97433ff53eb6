// Two-shot: each rank owns a slice of every chunk. It reduces that slice from all inputs, and the
// others collect the result. A rank moves about twice the data, however many ranks there are.
//
// Slot r of a stage holds the input for owner r, and the rank's own slot holds its result for the
// chunk before. So one meeting serves the second shot of one chunk and the first of the next.
#include <array>

#include "local/algorithms.hpp"
#include "local/slicing.hpp"

namespace unisono::internal {

bool run_two_shot(Team& team, const Call& call) {
  const int me = team.rank();
  const ConstBytes in = call.in.block(me);
  const Bytes out = call.out.block(me);
  const Caching caching = team.caching_for(call);
  const size_t chunk_bytes = team.share_bytes() * team.size();
  const auto slot = [&](const Round& round, int rank, int owner) {
    return round.stage(rank) + (owner * team.share_bytes());
  };

  Round round = team.next_round();
  Slicing previous(0, 0, team.size());
  for (size_t offset = 0;; offset += chunk_bytes) {
    const Slicing chunk(offset, window(in, offset, chunk_bytes).size(), team.size());
    for (int owner = 0; owner < team.size(); ++owner) {
      if (owner != me) copy(chunk.of(in, owner), slot(round, me, owner));
    }

    if (!team.meet(round)) return false;

    for (int owner = 0; owner < team.size(); ++owner) {
      const Bytes result = previous.of(out, owner);
      if (owner != me) copy({slot(round, owner, owner), result.size()}, result.data(), caching);
    }
    if (offset >= in.size()) return true;

    const Round next = team.next_round();
    for (int rank = 0; rank < team.size(); ++rank) {
      team.sources()[rank] = rank == me ? chunk.of(in, me).data() : slot(round, rank, me);
    }
    const std::array to{Destination{chunk.of(out, me).data(), caching},
                        Destination{slot(next, me, me)}};
    reduce(call.dtype, call.op, team.sources(), std::span(to).subspan(out.empty() ? 1 : 0),
           count_of(chunk.length(me), call.dtype));
    previous = chunk;
    round = next;
  }
}

}  // namespace unisono::internal
