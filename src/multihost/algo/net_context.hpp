// The primitives on which collectives across hosts are built: rounds with the ranks of the same
// host, and transfers with the ranks of others. Every wait here ends on a time-out, a lost peer or
// a failure of the group.
#pragma once

#include <deque>
#include <map>
#include <vector>

#include "multihost/algo/schedule.hpp"
#include "multihost/fault/failure_detector.hpp"

namespace unisono::internal {

// For one thread at a time. Waits throw the group's failure.
class NetContext {
 public:
  NetContext(Team& team, const HostMap& map, const NetStaging& staging, ProgressEngine& engine,
             FailureDetector& detector);

  Team& team() const { return team_; }
  const HostMap& map() const { return map_; }
  const HostTree& tree() const { return tree_; }
  const NetStaging& staging() const { return staging_; }
  int rank() const { return member_.rank(); }
  int host() const { return host_; }
  int local_rank() const { return team_.rank(); }
  int local_size() const { return team_.size(); }
  bool leads() const { return local_rank() == 0; }

  void set_timeout(Millis timeout) { timeout_ = timeout; }

  // Waits for all ranks of this host to reach `round`, like Team::synchronise().
  void meet(const Round& round);

  // These start a transfer with a rank of another host.
  void send(int rank, ConstBytes data);
  void receive(int rank, Bytes data);
  // How many transfers have ever been started.
  uint64_t started() const { return completed_ + pending_.size(); }
  // Waits for the first `count` transfers, or for all.
  void complete(uint64_t count = UINT64_MAX);

  // After complete(): waits until the process may exit without losing data that a peer still needs.
  // Over TCP, that is so already.
  void confirm_delivery();
  // After a failure: gives back the buffers of the unfinished transfers.
  void withdraw();

 private:
  struct Pending {
    int peer;
    Mark RouteProgress::* direction;
    Mark mark;
  };

  Mark pop_completed(Transport& transport, uint64_t count);
  std::vector<int> awaited_peers();
  void wait(Doorbell& bell, FunctionRef<bool()> ready, FunctionRef<std::vector<int>()> awaited);

  Team& team_;
  Member& member_;
  const HostMap& map_;
  HostTree tree_{map_};
  const NetStaging& staging_;
  ProgressEngine& engine_;
  FailureDetector& detector_;
  int host_;
  Millis timeout_{};
  std::deque<Pending> pending_;
  uint64_t completed_ = 0;
  std::map<int, Mark> unconfirmed_;  // by peer
};

}  // namespace unisono::internal
