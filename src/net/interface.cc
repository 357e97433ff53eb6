// Lists this host's network interfaces, and chooses one.
#include "net/interface.hpp"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <memory>
#include <sstream>
#include <vector>

#include "core/errors.hpp"
#include "core/text.hpp"

namespace unisono::internal {
namespace {

constexpr const char* kInterfaceVariable = "UNISONO_INTERFACE";

// The interfaces that are up, with one entry for each address that is not link-local. IPv4 entries
// come first.
std::vector<Interface> list_interfaces() {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) throw os_error("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  std::vector<Interface> found;
  for (const ifaddrs* next = first; next != nullptr; next = next->ifa_next) {
    if (next->ifa_addr == nullptr || (next->ifa_flags & IFF_UP) == 0) continue;
    const int family = next->ifa_addr->sa_family;
    const void* bytes = nullptr;
    if (family == AF_INET) bytes = &reinterpret_cast<const sockaddr_in*>(next->ifa_addr)->sin_addr;
    if (family == AF_INET6)
      bytes = &reinterpret_cast<const sockaddr_in6*>(next->ifa_addr)->sin6_addr;
    std::array<char, INET6_ADDRSTRLEN> text{};
    if (bytes == nullptr || inet_ntop(family, bytes, text.data(), text.size()) == nullptr) continue;
    const std::string name = next->ifa_name;  // may end in an alias label, as in eth0:1
    if (!std::string_view(text.data()).starts_with("fe80:"))
      found.push_back({name.substr(0, name.find(':')), text.data()});
  }
  std::ranges::stable_sort(found, {}, &Interface::is_ipv6);
  return found;
}

std::string interface_of_default_route() {
  std::ifstream table("/proc/self/net/route");
  for (std::string line; std::getline(table, line);) {
    std::string name;
    std::string destination;
    std::istringstream(line) >> name >> destination;
    if (destination == "00000000") return name;
  }
  return "";
}

}  // namespace

bool Interface::is_named() { return environment_variable(kInterfaceVariable).has_value(); }

Interface Interface::choose(std::span<const Address> targets, bool use_environment) {
  std::vector<Interface> all = list_interfaces();
  std::string listing;
  for (const Interface& one : all)
    listing += fmt::format("{}{} ({})", listing.empty() ? "" : ", ", one.name, one.ip);

  std::string source;
  for (const Address& target : targets) {
    if (source.empty() || is_loopback(source)) source = source_towards(target).value_or("");
  }
  const bool wants_ipv6 = source.find(':') != std::string::npos;
  std::ranges::stable_sort(all, {},
                           [&](const Interface& one) { return one.is_ipv6() != wants_ipv6; });
  const auto find = [&](const std::string& wanted) {
    return std::ranges::find_if(
        all, [&](const Interface& one) { return one.name == wanted || one.ip == wanted; });
  };

  if (const auto named = environment_variable(kInterfaceVariable); named && use_environment) {
    if (find(*named) == all.end())
      reject("{} is '{}', but this host has only {}", kInterfaceVariable, *named, listing);
    return *find(*named);
  }
  std::erase_if(all, [](const Interface& one) { return is_loopback(one.ip); });
  for (const std::string& wanted : {source, interface_of_default_route()}) {
    if (find(wanted) != all.end()) return *find(wanted);
  }
  if (all.empty())
    throw Error(Code::system, "this job spans hosts, and this host has no network but loopback");
  return all[0];
}

}  // namespace unisono::internal
