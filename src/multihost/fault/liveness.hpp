// How one host learns that a rank on another has died, even if no call needs it just then.
//
// Each rank listens on a port, and accepts nobody. A watcher's connection waits in the queue, and
// the kernel resets it when the process ends. UCX's connections will not do: a forked child keeps
// them open, and over RDMA they notice a death only after a time-out.
#pragma once

#include <optional>
#include <string>

#include "core/health.hpp"
#include "net/interface.hpp"

namespace unisono::internal {

class LivenessListener {
 public:
  explicit LivenessListener(const Interface& interface);
  LivenessListener(const LivenessListener&) = delete;
  LivenessListener& operator=(const LivenessListener&) = delete;
  // Tells its watchers that this is no death.
  ~LivenessListener();

  std::string address() const { return address_.to_string(); }

 private:
  Address address_;
  Fd listener_;
};

// The watcher's end.
class LivenessProbe {
 public:
  // Takes a moment at most. If it cannot connect, its news is `absent`, or `if_refused` if nobody
  // listens.
  LivenessProbe(const std::string& address, Presence if_refused);

  // `joined` while all is well.
  Presence news();

 private:
  Fd socket_;
  Presence news_ = Presence::joined;
};

}  // namespace unisono::internal
