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

#include "core/backoff.hpp"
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
    std::optional<Interface> one = Interface::of(*next);
    if (!one || (next->ifa_flags & IFF_UP) == 0 || one->ip.starts_with("fe80:")) continue;
    one->is_first_address =
        one->name == next->ifa_name && std::ranges::none_of(found, [&](const Interface& earlier) {
          return earlier.name == one->name && earlier.is_ipv6() == one->is_ipv6();
        });
    found.push_back(std::move(*one));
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

std::optional<Interface> Interface::of(const ifaddrs& entry) {
  const int family = entry.ifa_addr != nullptr ? entry.ifa_addr->sa_family : AF_UNSPEC;
  const void* bytes = nullptr;
  if (family == AF_INET) bytes = &reinterpret_cast<const sockaddr_in*>(entry.ifa_addr)->sin_addr;
  if (family == AF_INET6) bytes = &reinterpret_cast<const sockaddr_in6*>(entry.ifa_addr)->sin6_addr;
  std::array<char, INET6_ADDRSTRLEN> text{};
  if (bytes == nullptr || inet_ntop(family, bytes, text.data(), text.size()) == nullptr)
    return std::nullopt;
  const std::string label = entry.ifa_name;  // may end in an alias, as in eth0:1
  return Interface{label.substr(0, label.find(':')), text.data(),
                   (entry.ifa_flags & IFF_RUNNING) != 0};
}

bool Interface::is_own_address(const std::string& ip) {
  bool is_own = false;
  caught([&] { is_own = std::ranges::count(list_interfaces(), ip, &Interface::ip) != 0; });
  return is_own;
}

std::optional<std::string> Interface::why_not_ready() const {
  const std::vector<Interface> all = list_interfaces();
  const auto now = std::ranges::find_if(
      all, [&](const Interface& one) { return one.name == name && one.ip == ip; });
  const auto says = [&](const char* state) {
    return fmt::format("this host's interface {} {}", to_string(), state);
  };
  if (now == all.end()) return says("is down, or has lost that address");
  if (!now->is_running) return says("is not running, and may have no carrier");
  if (is_tentative(ip)) return says("has not passed duplicate address detection");
  return std::nullopt;
}

void Interface::await_ready(Millis time_left, FunctionRef<void()> check) const {
  WaitDeadline deadline(time_left - std::min(time_left / 4, Millis(5000)));
  for (Backoff backoff; const std::optional<std::string> why = why_not_ready(); backoff.pause()) {
    if (deadline.has_expired()) {
      throw Error(Code::timeout,
                  fmt::format("{}. Bring it up, or set {} to another", *why, kInterfaceVariable));
    }
    check();
  }
}

Error with_link_state(const Error& error, std::span<const Address> targets) {
  std::optional<std::string> why;
  if (error.code() == Code::timeout)
    caught([&] { why = Interface::choose(targets).why_not_ready(); });
  if (!why || std::string_view(error.what()).find(*why) != std::string_view::npos) return error;
  return {error.code(), fmt::format("{}. Note that {}", error.what(), *why),
          std::vector<int>(error.ranks().begin(), error.ranks().end())};
}

bool Interface::is_named() { return environment_variable(kInterfaceVariable).has_value(); }

Interface Interface::choose(std::span<const Address> targets, bool use_environment) {
  std::vector<Interface> all = list_interfaces();
  std::string listing;
  for (const Interface& one : all) listing += (listing.empty() ? "" : ", ") + one.to_string();

  std::string source;
  for (const Address& target : targets) {
    if (!source.empty() && !is_loopback(source)) break;
    // No route starts from an IPv6 address that is still tentative.
    const bool is_own = std::ranges::count(all, target.host, &Interface::ip) != 0;
    source = is_own ? target.host : source_towards(target).value_or("");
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
  const auto running = std::ranges::find_if(all, &Interface::is_running);
  return running != all.end() ? *running : all[0];
}

}  // namespace unisono::internal
