// Everything that a rank needs besides its host's segment when its group spans hosts.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "multihost/algo/algorithms.hpp"
#include "multihost/fault/acceptor.hpp"

namespace unisono::internal {

// The transport and sockets through which other hosts reach one rank. They are opened before the
// group forms.
struct Endpoint {
  // First waits for the interface: see Interface::await_ready().
  Endpoint(TransportKind chosen_kind, Interface chosen, int rank, Millis time_left,
           FunctionRef<void()> check);

  // The endpoint's addresses and secret, serialised for the other ranks.
  std::string contact() const;
  // The part of a contact that Transport::add_peer takes.
  static std::string transport_address(std::string_view contact);

  TransportKind kind;
  Interface interface;
  std::unique_ptr<Transport> transport;
  std::unique_ptr<LivenessListener> liveness;
  // The Paxos acceptor's socket. It listens from the start, so that a refused connection proves a
  // death, but no connection is accepted until a shrink.
  Address acceptor_address;
  Fd acceptor_socket;
  Token acceptor_secret = random_token();
};

class Network {
 public:
  // `contacts` holds every rank's Endpoint::contact(). The constructor waits for no other rank.
  Network(Team& team, HostMap map, Endpoint endpoint, const std::vector<std::string>& contacts);

  // Opens this rank's endpoint for a new group, in which it will be `rank`.
  Endpoint open_endpoint(int rank, const Options& options) const;

  std::string describe() const;

  // The host map of a new group whose rank i is rank `parent_ranks[i]` of this group.
  HostMap map_of(std::span<const int> parent_ranks) const;

  // Runs one collective, and only one at a time. Throws a Rejection, or else the group's failure.
  void run(const Call& call, Mailbox& mailbox) { run_across_hosts(net_, doubling_, mailbox, call); }

  // Whether the other hosts hold all that this rank's finished sends have sent.
  bool have_sends_arrived() {
    return engine_.with_transport(
        [](Transport& transport) { return transport.has_all_arrived(Traffic::transfers); });
  }

  // See FailureDetector::spread_failure(). Call this before any error reaches the user, who may
  // then exit.
  void spread_failure() noexcept { detector_.spread_failure(); }

  // Opens this rank's endpoint for the group that a shrink forms, and appends its Paxos acceptor to
  // `running`. If the endpoint cannot be opened, the acceptor tells the others not to wait.
  Endpoint start_shrink(const std::vector<int>& gone, const Options& options,
                        std::vector<std::shared_ptr<Acceptor>>& running);
  std::span<const AcceptorAddress> acceptors() const { return acceptors_; }

 private:
  Member& member_;
  HostMap map_;
  TransportKind kind_;
  Interface interface_;
  NetStaging staging_{member_.segment(), map_};
  std::unique_ptr<LivenessListener> liveness_;
  Fd acceptor_socket_;
  std::vector<AcceptorAddress> acceptors_;
  ProgressEngine engine_;
  FailureDetector detector_;
  NetContext net_;
  RecursiveDoubling doubling_{net_};
};

}  // namespace unisono::internal
