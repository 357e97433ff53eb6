// Puts one request to many ballot boxes at once, with a connection for each.
#pragma once

#include <list>
#include <map>
#include <set>
#include <span>

#include "core/deadline.hpp"
#include "core/function_ref.hpp"
#include "multihost/fault/message.hpp"
#include "multihost/fault/paxos.hpp"

namespace unisono::internal {

// For one thread.
class RequestBroadcast {
 public:
  // Null in place of a reply means that the rank is dead.
  using Hear = FunctionRef<void(int rank, Reply* reply)>;

  RequestBroadcast(std::span<const AcceptorAddress> boxes, const PaxosRequest& request)
      : boxes_(boxes), request_(request.to_wire()) {}

  void reword(const PaxosRequest& request) { request_ = request.to_wire(); }

  // It is called again and again, until it has been heard once.
  void ask(int rank);
  bool is_done() const { return unheard_.empty(); }

  // Waits a moment at most.
  void advance(Hear hear);

 private:
  struct Visit {
    int rank;
    Fd socket;
    OutgoingLetter request;
    IncomingLetter reply;
    bool is_connected = false;
    bool has_asked = false;
    Deadline patience{Millis(1000)};
  };

  void start_visits(Hear hear);
  // Whether the visit is over.
  bool advance(Visit& visit, Hear hear);
  void end_visit(int rank, int error, Hear hear);

  std::span<const AcceptorAddress> boxes_;
  std::string request_;
  std::set<int> unheard_;
  std::multimap<int64_t, int> due_;  // by ticks()
  std::list<Visit> visits_;
};

}  // namespace unisono::internal
