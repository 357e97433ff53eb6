// How the ranks of other hosts reach one rank of one group.
#pragma once

#include <string>
#include <vector>

#include "net/dialer.hpp"
#include "net/interface.hpp"
#include "net/wire.hpp"

namespace unisono::internal {

struct Contact {
  // Each rank listens twice: for the transport, and for the election of a shrink.
  enum class Service : uint8_t { transport, election };

  std::string to_wire() const {
    std::vector<std::string> parts{encode(id), encode(ports), ucx_address};
    for (const std::string& ip : ips) parts.push_back(pack_ip(ip));
    return bundle(parts);
  }

  static Contact from_wire(std::string_view wire) {
    std::vector<std::string> parts = unbundle(wire);
    parts.resize(std::max<size_t>(parts.size(), 3));
    Contact contact{decode<Token>(parts[0]), decode<decltype(ports)>(parts[1]), parts[2]};
    for (const std::string& bytes : std::span(parts).subspan(3)) contact.add_ip(unpack_ip(bytes));
    return contact;
  }

  void add_ip(const std::string& ip) {
    if (!ip.empty() && std::ranges::count(ips, ip) == 0) ips.push_back(ip);
  }

  uint16_t& port(Service service) { return ports.at(static_cast<size_t>(service)); }

  Credentials credentials(Service service, const Token& key,
                          Encryption encryption = encryption_setting()) const {
    return {key, digest(encode(id) + encode(service)), encryption};
  }

  Dialer dialer(Service service, const Token& key,
                Encryption encryption = encryption_setting()) const {
    return {at_port(ips, ports.at(static_cast<size_t>(service))),
            credentials(service, key, encryption)};
  }

  // New for each rank of each group, so that whoever has its port later is never taken for it.
  Token id = {};
  std::array<uint16_t, 2> ports = {};  // by Service
  std::string ucx_address = {};
  std::vector<std::string> ips = {};  // best first
};

}  // namespace unisono::internal
