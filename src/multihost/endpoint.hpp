// The transport and sockets through which other hosts reach one rank. They are opened before the
// group forms.
#pragma once

#include <memory>
#include <vector>

#include "core/wait.hpp"
#include "multihost/transport/transport.hpp"

namespace unisono::internal {

// What a rank's endpoints have in common, in a group and in all that are split or shrunk from it.
struct NetworkSettings {
  TransportKind kind;
  Token key;
  Offer offer;
};

struct Endpoint {
  // UCX cannot start on an interface that is down, so this may wait for one.
  static Endpoint open(const NetworkSettings& settings, int rank, SupervisedWait wait);

  NetworkSettings settings;
  Contact contact;
  std::unique_ptr<Transport> transport;
  // They listen from the start, but no connection is accepted until a shrink.
  std::vector<Fd> acceptor_sockets;

 private:
  Endpoint(NetworkSettings chosen, int rank);
};

}  // namespace unisono::internal
