// Sends one Paxos request to many acceptors at once, over a connection to each.
#pragma once

#include <list>
#include <map>
#include <set>
#include <span>

#include "core/function_ref.hpp"
#include "elastic/paxos.hpp"
#include "multihost/transport/contact.hpp"
#include "net/frame.hpp"

namespace unisono::internal {

// The acceptors of one election, and the connections to them that no request is using.
struct Acceptors {
  std::span<const std::string> contacts;
  Token key;
  std::map<int, FrameStream> idle = {};
};

// For one thread.
class RequestBroadcast {
 public:
  using OnReply = FunctionRef<void(int rank, PaxosReply& reply)>;

  RequestBroadcast(Acceptors& acceptors, const PaxosRequest& request)
      : acceptors_(acceptors), request_(request.to_wire()) {}

  // Replaces the request, for those that have yet to be sent it.
  void set_request(const PaxosRequest& request) { request_ = request.to_wire(); }

  // Keeps trying `rank` until it replies, or is given up.
  void ask(int rank);
  void give_up(int rank) { unanswered_.erase(rank); }
  bool is_done() const { return unanswered_.empty(); }

  // Makes progress on all connections, and calls `on_reply` for each reply. Waits at most 10 ms.
  // Throws if this process lacks the descriptors to get any further.
  void advance(OnReply on_reply);

 private:
  struct Pending {
    int rank;
    Dialer dialer;
    std::optional<FrameStream> stream = {};
    Deadline age{Millis(0)};
  };

  void start_next();
  bool advance(Pending& pending, OnReply on_reply);

  Acceptors& acceptors_;
  std::string request_;
  std::set<int> unanswered_;
  std::deque<int> queued_;
  std::list<Pending> pending_;
  std::optional<Deadline> shortage_;  // runs from the first shortage since the last reply
};

}  // namespace unisono::internal
