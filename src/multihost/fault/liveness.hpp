// How one host learns that a rank on another has died, even if no call needs it just then.
//
// Each rank listens on a port, and accepts nobody. A watcher's connection waits in the queue, and
// the kernel resets it when the process ends. UCX's connections will not do: a forked child keeps
// them open, and over RDMA they notice a death only after a time-out.
#pragma once

#include <optional>
#include <string>

#include "net/interface.hpp"
#include "shm/layout.hpp"

namespace unisono::internal {

class LivenessListener {
 public:
  explicit LivenessListener(const Interface& interface);
  LivenessListener(const LivenessListener&) = delete;
  LivenessListener& operator=(const LivenessListener&) = delete;
  // Tells its watchers that this is no death.
  ~LivenessListener();

  std::string address() const { return address_.to_string(); }
  // For an owner that serves callers after all, and so has no watchers.
  const Fd& listener() const { return listener_; }

 private:
  Address address_;
  Fd listener_;
};

// The watcher's end.
class LivenessProbe {
 public:
  // Takes a moment at most. If it cannot connect, its news is `absent`, or `refused` if nobody
  // listens.
  LivenessProbe(const std::string& address, Presence refused);

  // `joined` while all is well.
  Presence news();

 private:
  Fd socket_;
  Presence news_ = Presence::joined;
};

}  // namespace unisono::internal
