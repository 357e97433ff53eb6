// Assembles a rank's Network from the contacts of all ranks.
#include "multihost/network.hpp"

#include <algorithm>

#include <fmt/format.h>

namespace unisono::internal {
namespace {

std::unique_ptr<Transport> with_peers(std::unique_ptr<Transport> transport,
                                      const std::vector<std::string>& contacts) {
  for (int rank = 0; rank < std::ssize(contacts); ++rank) transport->add_peer(rank, contacts[rank]);
  return transport;
}

}  // namespace

Network::Network(Team& team, HostMap map, Endpoint endpoint, std::vector<std::string> contacts)
    : member_(team.member()),
      map_(std::move(map)),
      settings_(std::move(endpoint.settings)),
      contacts_(std::move(contacts)),
      acceptor_sockets_(std::move(endpoint.acceptor_sockets)),
      engine_(member_, with_peers(std::move(endpoint.transport), contacts_)),
      detector_(member_, map_, staging_, engine_),
      net_(team, map_, staging_, engine_, detector_) {
  // The root may have added the address that others see through NAT.
  settings_.offer.ips = Contact::from_wire(contacts_[member_.rank()]).ips;
  if (!net_.leads()) return;
  engine_.with_transport(
      [&](Transport& transport) { transport.register_memory(staging_.buffers()); });
}

void Network::await_witnesses(FunctionRef<void(const std::vector<int>& missing)> check) {
  std::vector<int> missing;
  const auto is_over = [&] {
    missing = detector_.unheard_witnesses();
    return missing.empty();
  };
  await(member_.state().p2p_bell, is_over, [&] { check(missing); });
}

std::string Network::describe() {
  return fmt::format("{} hosts, {}", map_.hosts(),
                     engine_.with_transport([](Transport& own) { return own.describe(); }));
}

HostMap Network::map_of(std::span<const int> parent_ranks) const {
  std::vector<int> hosts(parent_ranks.size());
  std::ranges::transform(parent_ranks, hosts.begin(), [&](int rank) { return map_.host_of(rank); });
  return HostMap(hosts);
}

}  // namespace unisono::internal
