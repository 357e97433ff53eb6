// Everything that a rank needs besides its host's segment when its group spans hosts.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "multihost/algo/algorithms.hpp"
#include "multihost/endpoint.hpp"

namespace unisono::internal {

class Network {
 public:
  // `contacts` holds every rank's, from Contact::to_wire(). The constructor waits for no other
  // rank.
  Network(Team& team, HostMap map, Endpoint endpoint, std::vector<std::string> contacts);

  // Waits until each of this rank's witnesses has connected or gone. Calls
  // `check` with the missing ones before each sleep, and that must throw if it is time to give up.
  void await_witnesses(FunctionRef<void(const std::vector<int>& missing)> check);

  // Opens this rank's endpoint for a new group, in which it will be `rank`.
  Endpoint open_endpoint(int rank, SupervisedWait wait) const {
    return Endpoint::open(settings_, rank, wait);
  }

  std::string describe();

  // The host map of a new group whose rank i is rank `parent_ranks[i]` of this group.
  HostMap map_of(std::span<const int> parent_ranks) const;

  // Runs one collective, and only one at a time. Throws a Rejection, or else the group's failure.
  void run(const Call& call, RingMailbox& mailbox) {
    run_across_hosts(net_, doubling_, mailbox, call);
  }

  // Whether the other hosts hold all that this rank's finished calls have sent.
  bool have_sends_arrived() {
    return engine_.with_transport(
        [](Transport& transport) { return transport.backlog().data == 0; });
  }

  FailureDetector& detector() { return detector_; }

  // For the election of a shrink, which has sockets of its own.
  std::span<const std::string> contacts() const { return contacts_; }
  const Token& key() const { return settings_.key; }
  std::vector<Fd> take_acceptor_sockets() { return std::move(acceptor_sockets_); }

 private:
  Member& member_;
  HostMap map_;
  NetworkSettings settings_;
  std::vector<std::string> contacts_;
  NetStaging staging_{member_.segment(), map_};
  std::vector<Fd> acceptor_sockets_;
  ProgressEngine engine_;
  FailureDetector detector_;
  NetContext net_;
  RecursiveDoubling doubling_{net_};
};

}  // namespace unisono::internal
