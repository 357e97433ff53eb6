// Sends one Paxos request to many acceptors at once, over a connection to each.
#pragma once

#include <list>
#include <map>
#include <set>
#include <span>

#include "core/function_ref.hpp"
#include "multihost/fault/paxos.hpp"
#include "net/client.hpp"

namespace unisono::internal {

// For one thread.
class RequestBroadcast {
 public:
  // A null reply means that the rank is dead: its host refused the connection.
  using OnReply = FunctionRef<void(int rank, PaxosReply* reply)>;

  RequestBroadcast(std::span<const AcceptorAddress> acceptors, const PaxosRequest& request)
      : acceptors_(acceptors), request_(request.to_wire()) {}

  // Replaces the request for the connections that start from now on.
  void set_request(const PaxosRequest& request) { request_ = request.to_wire(); }

  // Keeps trying `rank` until it replies or is found dead.
  void ask(int rank);
  bool is_done() const { return unanswered_.empty(); }

  // Makes progress on all connections, and calls `on_reply` for each result. Waits at most 10 ms.
  // Throws if this process lacks the descriptors to get any further.
  void advance(OnReply on_reply);

 private:
  struct Pending {
    int rank;
    Client client;
    bool is_connected = false;
    Deadline idle{Millis(1000)};
  };

  void start_connections(OnReply on_reply);
  // Returns whether the connection can be closed.
  bool advance(Pending& pending, OnReply on_reply);
  void on_error(int rank, int error, OnReply on_reply);

  std::span<const AcceptorAddress> acceptors_;
  std::string request_;
  std::set<int> unanswered_;
  std::multimap<int64_t, int> due_;  // the ranks to try, by the ticks() at which to do so
  std::list<Pending> pending_;
  std::optional<Deadline> shortage_;  // runs from the first shortage since the last reply
};

}  // namespace unisono::internal
