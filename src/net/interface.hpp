// Which network interface a job uses.
#pragma once

#include <span>
#include <string>

#include "net/address.hpp"

namespace unisono::internal {

struct Interface {
  // Chooses, in order of preference: the interface that UNISONO_INTERFACE names, if
  // `use_environment`; the one that leads to the first of `targets` that is on another host; the
  // one with the default route; any other but loopback. Throws if there is none.
  static Interface choose(std::span<const Address> targets = {}, bool use_environment = true);
  // Whether UNISONO_INTERFACE is set.
  static bool is_named();

  bool is_ipv6() const { return ip.find(':') != std::string::npos; }

  std::string name;
  std::string ip;  // the interface's numeric IP address
};

}  // namespace unisono::internal
