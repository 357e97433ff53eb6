// Which network interface a job uses.
#pragma once

#include <optional>
#include <span>
#include <string>

#include "core/function_ref.hpp"
#include "net/address.hpp"

struct ifaddrs;

namespace unisono::internal {

struct Interface {
  // Chooses, in order of preference: the interface that UNISONO_INTERFACE names, if
  // `use_environment`; the one that leads to the first of `targets` that is on another host; the
  // one with the default route; any other but loopback. Throws if there is none.
  static Interface choose(std::span<const Address> targets = {}, bool use_environment = true);
  // Whether UNISONO_INTERFACE is set.
  static bool is_named();

  // One entry of getifaddrs(), or nothing if the entry has no IP address.
  static std::optional<Interface> of(const ifaddrs& entry);
  static bool is_own_address(const std::string& ip);

  // Says why the interface cannot carry traffic yet, or nothing if it can. The kernel takes up to a
  // second to mark a new link as running, and UCX skips one that is not.
  std::optional<std::string> why_not_ready() const;
  // Waits until the interface is ready, calling `check` between tries. If it never is, throws
  // `timeout` somewhat before `time_left` is over, so that the peers learn the cause before they
  // time out.
  void await_ready(Millis time_left, FunctionRef<void()> check) const;

  std::string to_string() const { return name + " (" + ip + ")"; }
  bool is_ipv6() const { return ip.find(':') != std::string::npos; }

  std::string name;
  std::string ip;                 // the interface's numeric IP address
  bool is_running = false;        // when it was listed
  bool is_first_address = false;  // of its family on the device, and without an alias label
};

// If `error` is a time-out and the interface for `targets` is not ready, adds that to the message.
Error with_link_state(const Error& error, std::span<const Address> targets);

}  // namespace unisono::internal
