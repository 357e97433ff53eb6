// The backend for several hosts: shared memory within each, and UCX between them.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "bootstrap/host_backend.hpp"
#include "multihost/fault/liveness.hpp"
#include "multihost/host_map.hpp"
#include "multihost/transport/transport.hpp"

namespace unisono::internal {

// Where other hosts reach one rank.
struct Endpoint {
  Endpoint(Interface chosen, int rank)
      : interface(std::move(chosen)),
        transport(Transport::open(interface, rank)),
        tripwire(std::make_unique<LivenessListener>(interface)),
        ballot_box(std::make_unique<LivenessListener>(interface)) {}

  // What they need to know of it.
  std::string contact() const;

  Interface interface;
  std::unique_ptr<Transport> transport;
  std::unique_ptr<LivenessListener> tripwire;
  std::unique_ptr<LivenessListener> ballot_box;  // which nobody serves until a shrink
  Token secret = random_token();                 // of that
};

// `local` joins the ranks of this host, and has their numbers. `contacts` are those of all ranks.
// It waits for nobody.
std::unique_ptr<Backend> span_hosts(std::unique_ptr<LocalBackend> local, HostMap map,
                                    Endpoint endpoint, const std::vector<std::string>& contacts);

}  // namespace unisono::internal
