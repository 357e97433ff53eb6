// The interface through which a rank sees the ranks on other hosts.
#pragma once

#include <vector>

#include "core/health.hpp"
#include "p2p/channel.hpp"

namespace unisono::internal {

// What this rank knows about a peer.
struct PeerState {
  Presence presence = Presence::joined;
  bool blocked = false;
  std::optional<uint64_t> last_call = {};  // see number_of_call()
  bool is_closing = false;
};

// When a time-out last had reason to start again, as far as this host knows. From ticks(), or 0.
struct LastMotion {
  int64_t of_links = 0;        // an outage ended
  int64_t of_collectives = 0;  // that, or the data of a collective moved between any two hosts
};

// Thread-safe.
class RemoteRanks {
 public:
  virtual PeerState peer_state(int rank) const = 0;
  // Updates peer_state(rank) in the background. `rank` may be any_source.
  virtual void refresh(int rank) = 0;
  // Queries the other hosts, and waits briefly for their answers. Returns the ranks that hold up
  // this rank's current collective, or none if it cannot tell.
  virtual std::vector<int> find_stragglers() = 0;
  virtual LastMotion last_motion() const = 0;
  virtual Channel& channel_to(int rank) = 0;
  // Once this host has failed: the failure that all hosts report. May wait briefly for them to
  // agree.
  virtual Error agreed_failure() = 0;

  // Drives the network. A waiting thread calls this repeatedly.
  virtual void progress() = 0;
  // Counts the threads that sleep on this rank's `p2p_bell`. A thread adds 1 before it sleeps and
  // -1 afterwards, so that network events ring the bell meanwhile.
  virtual void add_sleepers(int count) = 0;

 protected:
  ~RemoteRanks() = default;
};

}  // namespace unisono::internal
