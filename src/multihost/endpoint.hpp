// The transport and sockets through which other hosts reach one rank. They are opened before the
// group forms.
#pragma once

#include <memory>
#include <vector>

#include "multihost/transport/transport.hpp"

namespace unisono::internal {

// What a rank's endpoints have in common, in a group and in all that are split or shrunk from it.
struct NetworkSettings {
  TransportKind kind;
  Token key;
  Offer offer;
};

struct Endpoint {
  Endpoint(NetworkSettings chosen, int rank) : settings(std::move(chosen)) {
    contact = {.id = random_token(), .ips = settings.offer.ips};
    acceptor_sockets = listen_on(settings.offer.bound, contact.port(Contact::Service::election));
    std::vector<Fd> sockets =
        listen_on(settings.offer.bound, contact.port(Contact::Service::transport));
    transport = open_tcp_transport(std::move(sockets), contact, settings.key, rank);
    if (settings.kind == TransportKind::ucx)
      transport = open_ucx_transport(std::move(transport), settings.offer.preferred, contact, rank);
  }

  NetworkSettings settings;
  Contact contact;
  std::unique_ptr<Transport> transport;
  // They listen from the start, but no connection is accepted until a shrink.
  std::vector<Fd> acceptor_sockets;
};

}  // namespace unisono::internal
