// Which network interface a job uses.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "net/address.hpp"

namespace unisono::internal {

struct Interface {
  // The one that UNISONO_INTERFACE names. Or else the one that leads to the first of `targets` that
  // is not this host itself, or else that of the default route. Throws if there is none.
  static Interface choose(std::span<const Address> targets = {}, bool heeds_variable = true);
  static bool is_named();

  bool is_ipv6() const { return number.find(':') != std::string::npos; }

  std::string name;
  std::string number;  // its address
};

}  // namespace unisono::internal
