// Reading and writing the departures in a host's KnownState table.
#include "multihost/fault/ledger.hpp"

namespace unisono::internal {

Presence Ledger::presence_of(int rank) const {
  return member_.local_rank_of(rank)
             ? member_.presence_of(rank)
             : std::max(staging_.known_state(rank).presence.load(), Presence::joined);
}

std::optional<Commitment> Ledger::last_commitment_of(int rank) const {
  if (const std::optional<int> local = member_.local_rank_of(rank)) {
    const RankState& state = member_.segment().state_of(*local);
    return state.presence > Presence::joined ? std::optional(state.commitment.load())
                                             : std::nullopt;
  }
  const KnownState& known_state = staging_.known_state(rank);
  return known_state.has_ended ? std::optional(known_state.last_commitment.load()) : std::nullopt;
}

std::optional<int> Ledger::monitor_of(int host) const {
  for (const int rank : map_.ranks_on(host)) {
    if (presence_of(rank) == Presence::joined) return rank;
  }
  return std::nullopt;
}

std::vector<Departure> Ledger::departures() const {
  std::vector<Departure> all;
  for (int rank = 0; rank < map_.ranks(); ++rank) {
    const Presence presence = presence_of(rank);
    if (presence <= Presence::joined) continue;
    const std::optional<Commitment> commitment = last_commitment_of(rank);
    all.push_back({rank, presence, commitment ? static_cast<int>(*commitment) : -1});
  }
  return all;
}

// The connections of a rank that leaves may break before its goodbye is read. So `left` overwrites
// `dead`, and never the reverse.
void Ledger::record(const Departure& departure) const {
  const auto [rank, presence, last_commitment] = departure;
  if (rank < 0 || rank >= map_.ranks() || member_.local_rank_of(rank) ||
      (presence != Presence::left && presence != Presence::dead))
    return;
  KnownState& known_state = staging_.known_state(rank);
  if (last_commitment >= 0) {
    known_state.last_commitment = static_cast<Commitment>(last_commitment);
    known_state.has_ended = true;
  }
  int64_t never = 0;
  known_state.gone_at.compare_exchange_strong(never, ticks());
  Presence unknown = Presence::absent;
  if (!known_state.presence.compare_exchange_strong(unknown, presence) &&
      presence == Presence::left)
    known_state.presence = presence;
}

}  // namespace unisono::internal
