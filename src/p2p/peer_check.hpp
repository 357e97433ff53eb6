// Decides whether a wait for a message or a signal can still succeed.
#pragma once

#include <bitset>
#include <optional>

#include "p2p/roster.hpp"

namespace unisono::internal {

// A wait for one rank fails once that rank has gone. A wait for any_source does not fail merely
// because some rank has gone, since that rank may have finished its work. It fails once all other
// ranks have gone, or once one has died and all the rest are blocked.
class PeerCheck {
 public:
  // Takes a snapshot of the peers, and returns whether any has gone. The caller must then collect
  // what those ranks sent before they went, and only afterwards ask is_lost().
  bool update(const Roster& roster) {
    bool any_dead = false;
    bool all_idle = roster.peer_state(roster.rank()).blocked;
    all_gone_ = roster.size() > 1;
    for (int rank = 0; rank < roster.size(); ++rank) {
      if (rank == roster.rank()) continue;
      const PeerState peer = roster.peer_state(rank);
      unreachable_[rank] = peer.presence > Presence::joined;
      gone_[rank] = unreachable_[rank] ? !may_yet_receive(roster, rank) : peer.is_closing;
      any_dead |= peer.presence == Presence::dead;
      all_gone_ &= gone_[rank];
      all_idle &= gone_[rank] || peer.blocked;
    }
    if (!any_dead || !all_idle) {
      stalemate_.reset();
    } else if (!stalemate_) {
      stalemate_.emplace(roster.remote() != nullptr ? kStalemateAcrossHosts : kStalemate);
    }
    return gone_.any() || unreachable_.any();
  }

  // Restarts the stalemate timer, because a batch of transfers has ended.
  void note_progress() { stalemate_.reset(); }

  bool is_lost(int source) const {
    return source == any_source ? all_gone_ || (stalemate_ && stalemate_->expired())
                                : gone_[source];
  }

  // A rank that is closing sends no more, but still receives.
  bool cannot_receive(int target) const { return unreachable_[target]; }

 private:
  static bool may_yet_receive(const Roster& roster, int rank) {
    return !roster.is_on_this_host(rank) && roster.remote()->channel_to(rank).may_yet_receive();
  }

  // How long all ranks must stay blocked to count as stuck. A rank that is about to wake still
  // appears blocked.
  static constexpr Millis kStalemate{30};
  static constexpr Millis kStalemateAcrossHosts{400};

  std::bitset<kMaxRanks> gone_;
  std::bitset<kMaxRanks> unreachable_;
  bool all_gone_ = false;
  std::optional<Deadline> stalemate_;
};

}  // namespace unisono::internal
