// The addresses at which other hosts may reach this one.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "net/address.hpp"

namespace unisono::internal {

// One address of a network interface.
struct Interface {
  static std::optional<Interface> with_address(const std::string& ip);

  std::string to_string() const { return name + " (" + ip + ")"; }
  bool is_ipv6() const { return ip.find(':') != std::string::npos; }

  std::string name;
  std::string ip;
  bool is_running = false;  // when it was listed
};

// What a listener on this host tells others to dial.
struct Offer {
  // Offers the addresses of the interface that UNISONO_INTERFACE names, if `use_environment`, and
  // otherwise those of all but loopback. The preferred one leads to the first of `targets` that is
  // on another host, or else has a default route. Throws if there is no address.
  static Offer choose(std::span<const Address> targets = {}, bool use_environment = true);
  // Whether UNISONO_INTERFACE is set.
  static bool is_named();

  Interface preferred;
  std::vector<std::string> ips;    // best first
  std::vector<std::string> bound;  // for listen_on()
};

// Each of `ips`, with `port`.
std::vector<Address> at_port(std::span<const std::string> ips, uint16_t port);

// If `error` is a time-out and the interface for `targets` is not running, adds that to the
// message.
Error with_link_state(const Error& error, std::span<const Address> targets);

}  // namespace unisono::internal
