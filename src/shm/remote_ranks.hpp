// The ranks of a communicator that are on other hosts, as far as this layer must know of them.
#pragma once

#include <vector>

#include "p2p/channel.hpp"
#include "shm/layout.hpp"

namespace unisono::internal {

// What is known of a rank.
struct PeerState {
  Presence presence = Presence::joined;
  bool blocked = false;
  std::optional<uint64_t> last_call = {};  // as in RankState
};

// Thread-safe.
class RemoteRanks {
 public:
  virtual PeerState peer_state(int rank) const = 0;
  // Has that brought up to date, in the background. `rank` may be any_source.
  virtual void refresh(int rank) = 0;
  // Asks everyone, and waits a moment. Returns the ranks that hold up our current collective, if it
  // can tell.
  virtual std::vector<int> find_stragglers() = 0;
  virtual Channel& channel_to(int rank) = 0;
  // Once this host has failed: the failure that all hosts report. It may wait a moment for that.
  virtual Error agreed_failure() = 0;

  // A waiting thread calls this over and over.
  virtual void progress() = 0;
  // One that goes to sleep on its seat's mail bell adds itself, to have it rung for any news.
  virtual void add_sleepers(int count) = 0;

 protected:
  ~RemoteRanks() = default;
};

}  // namespace unisono::internal
