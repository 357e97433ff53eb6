// The primitives on which collectives across hosts are built: rounds with the ranks of the same
// host and, for a host's leader, transfers with the other leaders. Every wait here ends on a
// time-out, a lost peer or a failure of the group.
#pragma once

#include <vector>

#include "multihost/fault/failure_detector.hpp"

namespace unisono::internal {

// For one thread at a time. Waits throw the group's failure.
class NetContext {
 public:
  NetContext(Team& team, const HostMap& map, const NetStaging& staging, ProgressEngine& engine,
             FailureDetector& detector);

  Team& team() const { return team_; }
  const HostMap& map() const { return map_; }
  const NetStaging& staging() const { return staging_; }
  int rank() const { return member_.rank(); }
  int host() const { return host_; }
  int local_rank() const { return team_.rank(); }
  int local_size() const { return team_.size(); }
  bool leads() const { return local_rank() == 0; }

  void set_timeout(Millis timeout) { timeout_ = timeout; }

  // Waits for all ranks of this host to reach `round`, like Team::synchronise().
  void meet(const Round& round);

  // For the host's leader only. send() and receive() start a transfer with the leader of `host`,
  // and complete() waits for all transfers.
  void send(int host, ConstBytes data);
  void receive(int host, Bytes data);
  void complete();

  // Acknowledges the data received so far to its senders, and waits for the acknowledgements of the
  // data sent. Call this after complete(). The process may then exit without losing data that a
  // peer still needs.
  void confirm_delivery();

 private:
  // The state of the `delivered` acknowledgements between this host and another.
  struct AckState {
    bool must_send_ack = false;  // data has come from the host since the last confirm_delivery()
    bool expects_ack = false;    // data has gone to the host since the last confirm_delivery()
    uint64_t acks_expected = 0;  // over the life of the group
  };

  AckState& begin_transfer_with(int host);
  void wait(Doorbell& bell, FunctionRef<bool()> ready, FunctionRef<std::vector<int>()> awaited);

  Team& team_;
  Member& member_;
  const HostMap& map_;
  const NetStaging& staging_;
  ProgressEngine& engine_;
  FailureDetector& detector_;
  int host_;
  Millis timeout_{};
  std::vector<AckState> acks_;
  std::vector<int> unconfirmed_hosts_;
};

}  // namespace unisono::internal
