// One rank's Paxos acceptor. It replies on a thread of its own, for as long as the old communicator
// lives.
#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>

#include "elastic/paxos.hpp"
#include "multihost/fault/failure_detector.hpp"
#include "net/listener.hpp"

namespace unisono::internal {

// Thread-safe.
class Acceptor {
 public:
  // `contact` is the one that the rank will have in the new group.
  Acceptor(std::vector<Fd> sockets, const Credentials& credentials, GoneList gone,
           std::string contact, FailureDetector& detector);

  const GoneList& gone() const { return gone_; }
  // A list that conflicts with this rank's, if a request has shown one.
  std::optional<GoneList> conflict();

  // Returns the decided value, waiting up to `longest` for a decision.
  std::optional<std::string> value(Millis longest = {});
  void learn(std::string value);

  // Whether a lower rank has recently sent a request, and so is acting as the proposer.
  bool has_lower_proposer();
  // The ranks that the lower proposer was still waiting for, at its last ping.
  std::vector<int> missing();

  // Reports in later replies that this rank's time-out has passed.
  void set_overdue();
  // Reports in later replies that this rank will join no new group. The acceptor still votes.
  void withdraw();

 private:
  PaxosReply answer(PaxosRequest request);
  void announce_vote();

  const GoneList gone_;
  FailureDetector& detector_;

  std::mutex mutex_;
  std::condition_variable decided_;
  PaxosReply record_;
  std::optional<Deadline> proposer_lease_;
  std::vector<int> missing_;
  bool has_voted_ = false;
  std::optional<GoneList> conflict_;

  ReplyServer server_;
};

}  // namespace unisono::internal
