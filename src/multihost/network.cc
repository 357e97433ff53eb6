// Opens a rank's endpoint, and assembles its Network from the contacts of all ranks.
#include "multihost/network.hpp"

#include <algorithm>

#include <fmt/format.h>

#include "net/wire.hpp"

namespace unisono::internal {
namespace {

// The parts of Endpoint::contact().
enum ContactPart : size_t { kTransport, kLiveness, kAcceptor, kAcceptorSecret };

std::vector<std::string> parts_of(const std::vector<std::string>& contacts, ContactPart part) {
  std::vector<std::string> parts;
  parts.reserve(contacts.size());
  for (const std::string& contact : contacts) parts.push_back(unbundle(contact).at(part));
  return parts;
}

std::unique_ptr<Transport> with_peers(std::unique_ptr<Transport> transport,
                                      const std::vector<std::string>& contacts) {
  for (int rank = 0; rank < std::ssize(contacts); ++rank)
    transport->add_peer(rank, Endpoint::transport_address(contacts[rank]));
  return transport;
}

Interface once_ready(Interface interface, Millis time_left, FunctionRef<void()> check) {
  interface.await_ready(time_left, check);
  return interface;
}

}  // namespace

Endpoint::Endpoint(TransportKind chosen_kind, Interface chosen, int rank, Millis time_left,
                   FunctionRef<void()> check)
    : kind(chosen_kind),
      interface(once_ready(std::move(chosen), time_left, check)),
      transport(Transport::open(kind, interface, rank)),
      liveness(std::make_unique<LivenessListener>(interface)),
      acceptor_address{interface.ip, 0},
      acceptor_socket(listen_on(acceptor_address)) {}

std::string Endpoint::contact() const {
  return bundle({transport->address(), liveness->address(), acceptor_address.to_string(),
                 encode(acceptor_secret)});
}

std::string Endpoint::transport_address(std::string_view contact) {
  return unbundle(contact).at(kTransport);
}

Network::Network(Team& team, HostMap map, Endpoint endpoint,
                 const std::vector<std::string>& contacts)
    : member_(team.member()),
      map_(std::move(map)),
      kind_(endpoint.kind),
      interface_(endpoint.interface),
      liveness_(std::move(endpoint.liveness)),
      acceptor_socket_(std::move(endpoint.acceptor_socket)),
      engine_(member_, with_peers(std::move(endpoint.transport), contacts)),
      detector_(member_, map_, staging_, engine_, parts_of(contacts, kLiveness)),
      net_(team, map_, staging_, engine_, detector_) {
  for (const std::string& contact : contacts) {
    const std::vector<std::string> parts = unbundle(contact);
    acceptors_.push_back({parts.at(kAcceptor), decode<Token>(parts.at(kAcceptorSecret))});
  }
  if (!net_.leads()) return;
  engine_.with_transport(
      [&](Transport& transport) { transport.register_memory(staging_.buffers()); });
}

Endpoint Network::open_endpoint(int rank, const Options& options) const {
  return {kind_, interface_, rank, std::min(options.timeout, member_.options().timeout), [&] {
            if (is_interrupted(options)) throw interruption(member_.rank());
          }};
}

std::string Network::describe() const {
  return fmt::format("{} hosts, {} on {}", map_.hosts(), Transport::name_of(kind_),
                     interface_.name);
}

HostMap Network::map_of(std::span<const int> parent_ranks) const {
  std::vector<int> hosts(parent_ranks.size());
  std::ranges::transform(parent_ranks, hosts.begin(), [&](int rank) { return map_.host_of(rank); });
  return HostMap(hosts);
}

Endpoint Network::start_shrink(const std::vector<int>& gone, const Options& options,
                               std::vector<std::shared_ptr<Acceptor>>& running) {
  const int rank = member_.rank();
  std::optional<Endpoint> endpoint;
  std::string contact;
  const auto no_endpoint =
      caught([&] { contact = endpoint.emplace(open_endpoint(rank, options)).contact(); });
  const auto no_acceptor = caught([&] {
    running.push_back(std::make_shared<Acceptor>(std::move(acceptor_socket_),
                                                 acceptors_[rank].secret, GoneList{rank, gone},
                                                 std::move(contact)));
  });
  if (const auto& cause = no_endpoint ? no_endpoint : no_acceptor)
    throw cause->ranks().empty() ? blame("shrink", rank, *cause) : *cause;
  return std::move(endpoint.value());
}

}  // namespace unisono::internal
