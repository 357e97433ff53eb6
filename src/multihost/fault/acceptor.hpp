// One rank's acceptor. It answers on a thread of its own, also after the shrink has returned.
#pragma once

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>

#include "multihost/fault/liveness.hpp"
#include "multihost/fault/paxos.hpp"

namespace unisono::internal {

// Thread-safe.
class Acceptor {
 public:
  // `contact` is where the rank will be in the new group.
  Acceptor(std::unique_ptr<LivenessListener> box, const Token& secret, int rank,
           std::string contact);
  Acceptor(const Acceptor&) = delete;
  Acceptor& operator=(const Acceptor&) = delete;
  ~Acceptor();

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
  void serve();
  Reply answer(PaxosRequest request);

  std::unique_ptr<LivenessListener> box_;
  Token secret_;
  int rank_;

  std::mutex mutex_;
  std::condition_variable decided_;
  Reply record_;
  std::optional<Deadline> led_;
  std::vector<int> missing_;

  std::atomic<bool> closing_{false};
  std::thread thread_;
};

}  // namespace unisono::internal
