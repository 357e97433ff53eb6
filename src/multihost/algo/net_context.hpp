// One rank's means to take part in a collective across hosts: rounds with the ranks of its own host
// and, if it leads that, exchanges with the other leaders. Every wait here keeps the failure
// contract.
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

  // As Team::synchronise.
  void meet(const Round& round);

  // For the leader: these start transfers, and complete() waits for all of them.
  void send(int host, ConstBytes data);
  void receive(int host, Bytes data);
  void complete();

  // Once a call has received all its data: says so to the senders, and waits to hear the same of
  // what it sent. The process may then end without taking any of that with it.
  void confirm_delivery();

 private:
  // Our dealings with another host.
  struct Account {
    bool is_owed = false;  // a `delivered` note, for this call
    bool owes = false;
    uint64_t deliveries = 0;
  };

  Account& account_with(int host);
  void wait(Doorbell& bell, FunctionRef<bool()> ready, FunctionRef<std::vector<int>()> awaited);

  Team& team_;
  Member& member_;
  const HostMap& map_;
  const NetStaging& staging_;
  ProgressEngine& engine_;
  FailureDetector& detector_;
  int host_;
  Millis timeout_{};
  std::vector<Account> accounts_;
  std::vector<int> open_accounts_;
};

}  // namespace unisono::internal
