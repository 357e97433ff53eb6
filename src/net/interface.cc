// Lists this host's network interfaces, and puts their addresses in order.
#include "net/interface.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <array>
#include <memory>

#include "core/errors.hpp"
#include "core/text.hpp"

namespace unisono::internal {
namespace {

constexpr const char* kInterfaceVariable = "UNISONO_INTERFACE";

// One entry for each address that is not link-local. An interface that is down may come up again.
std::vector<Interface> list_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) throw os_error("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<Interface> found;
  for (const ifaddrs* next = first; next != nullptr; next = next->ifa_next) {
    const sockaddr* address = next->ifa_addr;
    const int family = address != nullptr ? address->sa_family : AF_UNSPEC;
    const void* bytes = nullptr;
    if (family == AF_INET) bytes = &reinterpret_cast<const sockaddr_in*>(address)->sin_addr;
    if (family == AF_INET6) bytes = &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
    std::array<char, INET6_ADDRSTRLEN> ip{};
    if (bytes == nullptr || inet_ntop(family, bytes, ip.data(), ip.size()) == nullptr ||
        std::string_view(ip.data()).starts_with("fe80:"))
      continue;
    const std::string label = next->ifa_name;  // may end in an alias, as in eth0:1
    found.push_back(
        {label.substr(0, label.find(':')), ip.data(), (next->ifa_flags & IFF_RUNNING) != 0});
  }
  return found;
}

// The entry that leads to the first of `targets` that any does, or else the first that is running.
Interface prefer(const std::vector<Interface>& all, std::vector<Address> targets) {
  // Nothing but a default route leads to the addresses that are set aside for documentation.
  targets.insert(targets.end(), {{"192.0.2.1", 1}, {"2001:db8:ffff::1", 1}});
  for (const Address& target : targets) {
    // No route starts from an IPv6 address that is still tentative.
    auto found = std::ranges::find(all, target.host, &Interface::ip);
    if (found == all.end())
      found = std::ranges::find(all, source_towards(target).value_or(""), &Interface::ip);
    if (found != all.end()) return *found;
  }
  return std::ranges::max(all, {}, &Interface::is_running);
}

}  // namespace

std::optional<Interface> Interface::with_address(const std::string& ip) {
  std::vector<Interface> all;
  caught([&] { all = list_interfaces(); });
  const auto found = std::ranges::find(all, ip, &Interface::ip);
  return found != all.end() ? std::optional(*found) : std::nullopt;
}

bool Offer::is_named() { return environment_variable(kInterfaceVariable).has_value(); }

Offer Offer::choose(std::span<const Address> targets, bool use_environment) {
  std::vector<Interface> all = list_interfaces();
  std::string listing;
  for (const Interface& one : all) listing += (listing.empty() ? "" : ", ") + one.to_string();
  const std::string named =
      use_environment ? environment_variable(kInterfaceVariable).value_or("") : "";
  std::erase_if(all, [&](const Interface& one) {
    return named.empty() ? is_loopback(one.ip) : one.name != named && one.ip != named;
  });
  if (all.empty() && !named.empty())
    reject("{} is '{}', but this host has only {}", kInterfaceVariable, named, listing);
  if (all.empty())
    throw Error(Code::system, "this job spans hosts, and this host has no network but loopback");

  const Interface best = prefer(all, {targets.begin(), targets.end()});
  std::ranges::stable_sort(all, {}, [&](const Interface& one) {
    const bool is_other_family_of_best = one.name == best.name && one.is_ipv6() != best.is_ipv6();
    return std::tuple(one.ip != best.ip, !is_other_family_of_best, !one.is_running);
  });
  // A host of containers may have hundreds.
  constexpr size_t kMostOffered = 8;
  std::vector<std::string> ips;
  for (const Interface& one : std::span(all).first(std::min(all.size(), kMostOffered)))
    ips.push_back(one.ip);
  return {best, ips, named.empty() ? std::vector<std::string>{kEveryAddress} : ips};
}

std::vector<Address> at_port(std::span<const std::string> ips, uint16_t port) {
  std::vector<Address> addresses;
  addresses.reserve(ips.size());
  for (const std::string& ip : ips) addresses.push_back({ip, port});
  return addresses;
}

Error with_link_state(const Error& error, std::span<const Address> targets) {
  std::optional<Interface> own;
  if (error.code() == Code::timeout) caught([&] { own = Offer::choose(targets).preferred; });
  if (!own || own->is_running) return error;
  return {error.code(),
          fmt::format("{}. Note that this host's interface {} is not running", error.what(),
                      own->to_string()),
          std::vector<int>(error.ranks().begin(), error.ranks().end())};
}

}  // namespace unisono::internal
