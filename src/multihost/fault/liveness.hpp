// Detects the death of a rank on another host, even while no call is waiting for that rank.
//
// Each rank listens on a TCP port, and accepts no connection while it runs. A monitor's connection
// waits in the listen queue, and the kernel resets it when the process ends. The transport
// cannot serve this purpose: a forked child keeps UCX's connections open, and over RDMA they notice
// a death only after a time-out.
#pragma once

#include <string>

#include "core/health.hpp"
#include "net/interface.hpp"

namespace unisono::internal {

class LivenessListener {
 public:
  explicit LivenessListener(const Interface& interface);
  LivenessListener(const LivenessListener&) = delete;
  LivenessListener& operator=(const LivenessListener&) = delete;
  // Sends one byte on each queued connection, which tells the monitors that this rank left and did
  // not die.
  ~LivenessListener();

  std::string address() const { return address_.to_string(); }

 private:
  Address address_;
  Fd listener_;
};

// A monitor's connection to another rank's LivenessListener.
class LivenessProbe {
 public:
  // Tries to connect for up to 100 ms. If the connection is refused, poll() returns `if_refused`.
  // After any other failure to connect, poll() returns `absent`.
  LivenessProbe(const std::string& address, Presence if_refused);

  // Returns `joined` while the connection is open, and then `left` or `dead`. Does not block.
  Presence poll();

 private:
  Fd socket_;
  Presence presence_ = Presence::joined;
};

}  // namespace unisono::internal
