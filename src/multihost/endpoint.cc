#include "multihost/endpoint.hpp"

#include "core/errors.hpp"

namespace unisono::internal {

Endpoint::Endpoint(NetworkSettings chosen, int rank) : settings(std::move(chosen)) {
  contact = {.id = random_token(), .ips = settings.offer.ips};
  acceptor_sockets = listen_on(settings.offer.bound, contact.port(Contact::Service::election));
  std::vector<Fd> sockets =
      listen_on(settings.offer.bound, contact.port(Contact::Service::transport));
  transport = open_tcp_transport(std::move(sockets), contact, settings.key, rank);
  if (settings.kind == TransportKind::ucx)
    transport = open_ucx_transport(std::move(transport), settings.offer.preferred, contact, rank);
}

Endpoint Endpoint::open(const NetworkSettings& settings, int rank, SupervisedWait wait) {
  const Interface& link = settings.offer.preferred;
  const auto is_running = [&] {
    return Interface::with_address(link.ip).value_or(Interface()).is_running;
  };
  const std::string awaited = "its interface " + link.to_string() + " to come up";
  // A short outage may have ended by the time that we look, so one failure proves nothing.
  for (bool was_running = false; settings.kind == TransportKind::ucx && !was_running;) {
    try {
      return {settings, rank};
    } catch (const Error&) {
      was_running = is_running();
    }
    wait.poll_until(is_running, [&] { return Absence{"UCX", {}, {}, awaited}; });
  }
  return {settings, rank};
}

}  // namespace unisono::internal
