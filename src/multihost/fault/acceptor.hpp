// One rank's acceptor. It answers on a thread of its own, also after the shrink has returned.
#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>

#include "multihost/fault/paxos.hpp"
#include "net/listener.hpp"

namespace unisono::internal {

// Thread-safe.
class Acceptor {
 public:
  // `contact` is where the rank will be in the new group.
  Acceptor(Fd socket, const Token& secret, int rank, std::string contact);

  // Waits up to `longest` for one.
  std::optional<std::string> value(Millis longest = {});
  void learn(std::string value);

  // Whether a rank before ours is at work as the proposer, and whom that one last missed.
  bool is_led();
  std::vector<int> missing();

  void set_overdue();
  // The rank will join no group. It still votes.
  void withdraw();

 private:
  PaxosReply answer(PaxosRequest request);

  int rank_;

  std::mutex mutex_;
  std::condition_variable decided_;
  PaxosReply record_;
  std::optional<Deadline> led_;
  std::vector<int> missing_;

  ReplyServer server_;
};

}  // namespace unisono::internal
