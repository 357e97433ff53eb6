// Whether a wait for a message or a signal can still end well.
#pragma once

#include <bitset>
#include <optional>

#include "shm/member.hpp"

namespace unisono::internal {

// A rank that has gone may have finished its work, so that alone fails no wait for any_source. Such
// a wait is hopeless once all others have gone, or once one has died and all the rest are blocked.
class PeerCheck {
 public:
  // Returns whether any rank has gone. What they sent before is to be taken after this.
  bool look(const Member& member) {
    bool any_dead = false;
    bool all_idle = member.state().is_blocked();
    all_gone_ = member.size() > 1;
    for (int rank = 0; rank < member.size(); ++rank) {
      if (rank == member.rank()) continue;
      const PeerState seat = member.peer_state(rank);
      gone_[rank] = seat.presence > Presence::joined;
      any_dead |= seat.presence == Presence::dead;
      all_gone_ &= gone_[rank];
      all_idle &= gone_[rank] || seat.blocked;
    }
    if (!any_dead || !all_idle) {
      stalemate_.reset();
    } else if (!stalemate_) {
      stalemate_.emplace(member.remote() != nullptr ? kStalemateAcrossHosts : kStalemate);
    }
    return gone_.any();
  }

  // Something has moved.
  void note_progress() { stalemate_.reset(); }

  bool is_hopeless(int source) const {
    return source == any_source ? all_gone_ || (stalemate_ && stalemate_->expired())
                                : gone_[source];
  }

 private:
  // A rank that is about to wake still looks as if it waits.
  static constexpr Millis kStalemate{30};
  static constexpr Millis kStalemateAcrossHosts{400};

  std::bitset<kMaxRanks> gone_;
  bool all_gone_ = false;
  std::optional<Deadline> stalemate_;
};

}  // namespace unisono::internal
