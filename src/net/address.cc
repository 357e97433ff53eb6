// Parsing and resolving TCP addresses, and listening on or connecting to them.
#include "net/address.hpp"

#include <arpa/inet.h>
#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <cstring>
#include <memory>
#include <system_error>

#include <fmt/format.h>

#include "core/errors.hpp"
#include "core/text.hpp"
#include "net/interface.hpp"

namespace unisono::internal {
namespace {

using AddressList = std::unique_ptr<addrinfo, decltype([](addrinfo* list) { freeaddrinfo(list); })>;

// On failure, returns null and sets `why`.
AddressList look_up(const Address& address, std::string& why) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = AI_NUMERICSERV;
  addrinfo* list = nullptr;
  const int status =
      getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &list);
  if (status != 0) why = gai_strerror(status);
  return AddressList(list);
}

std::optional<Address> numeric_form(const sockaddr* address, socklen_t length) {
  std::array<char, NI_MAXHOST> text{};
  if (address->sa_family == AF_UNIX ||
      getnameinfo(address, length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST) != 0)
    return std::nullopt;
  // A listener of both families shows its IPv4 peers as IPv6 addresses with this prefix.
  constexpr std::string_view kMapped = "::ffff:";
  std::string_view host = text.data();
  if (host.starts_with(kMapped) && host.find('.') != host.npos) host.remove_prefix(kMapped.size());
  // Both families have the port at the same offset.
  return Address{std::string(host), ntohs(reinterpret_cast<const sockaddr_in*>(address)->sin_port)};
}

std::optional<Address> end_of(const Fd& socket, decltype(getsockname) query) {
  sockaddr_storage storage{};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t length = sizeof(storage);
  return query(socket.get(), address, &length) == 0 ? numeric_form(address, length) : std::nullopt;
}

// Opens a socket for a numeric address, and calls `use` on it, which returns as a system call does.
Fd open_for(const Address& address, int type, int& error,
            FunctionRef<int(const Fd&, const addrinfo&)> use) {
  std::string why;
  const AddressList found = look_up(address, why);
  Fd socket = found ? open_socket(found->ai_family, type) : Fd();
  if (socket && (use(socket, *found) == 0 || errno == EINPROGRESS)) return socket;
  error = found ? errno : EINVAL;
  return {};
}

constexpr auto kConnect = [](const Fd& socket, const addrinfo& to) {
  return connect(socket.get(), to.ai_addr, to.ai_addrlen);
};

Fd listen_on_one(const Address& address, int& error) {
  Fd listener = open_for(address, SOCK_STREAM, error, [&](const Fd& socket, const addrinfo& own) {
    set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
    set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    // A new IPv6 address cannot be bound otherwise until duplicate address detection has ended.
    if (own.ai_family == AF_INET6 && address.host != kEveryAddress &&
        Interface::with_address(address.host))
      set_option(socket, IPPROTO_IP, IP_FREEBIND, 1);
    const int status = bind(socket.get(), own.ai_addr, own.ai_addrlen);
    return status != 0 ? status : listen(socket.get(), SOMAXCONN);
  });
  const bool lacks_ipv6 = !listener && address.host == kEveryAddress && error != EADDRINUSE;
  return lacks_ipv6 ? listen_on_one({"0.0.0.0", address.port}, error) : std::move(listener);
}

}  // namespace

Address Address::parse(std::string_view text) {
  constexpr size_t kLongestHost = 255;
  text = trim(text);
  const size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = trim(host.substr(1, host.size() - 2));
  const std::string_view banned =
      bracketed ? std::string_view("\0/[] ", 5) : std::string_view("\0/[] :", 6);
  if (colon == std::string_view::npos || host.empty() || host.size() > kLongestHost ||
      host.find_first_of(banned) != std::string_view::npos) {
    throw Error(Code::invalid_argument,
                fmt::format("'{}' is not an address. Write it like 127.0.0.1:29500, node1:29500 or "
                            "[::1]:29500",
                            text.substr(0, kLongestHost)));
  }
  const int port = parse_int("the port", text.substr(colon + 1), 0, UINT16_MAX);
  return {std::string(host), static_cast<uint16_t>(port)};
}

std::string Address::to_string() const {
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

bool is_loopback(std::string_view host) {
  return lowercase(host) == "localhost" || host == "::1" || host.starts_with("127.");
}

std::optional<Address> Address::local_end(const Fd& socket) { return end_of(socket, getsockname); }
std::optional<Address> Address::remote_end(const Fd& socket) { return end_of(socket, getpeername); }

std::string pack_ip(const std::string& ip) {
  const bool is_ipv6 = ip.find(':') != std::string::npos;
  std::string bytes(is_ipv6 ? sizeof(in6_addr) : sizeof(in_addr), '\0');
  const std::string unscoped = ip.substr(0, ip.find('%'));
  return inet_pton(is_ipv6 ? AF_INET6 : AF_INET, unscoped.c_str(), bytes.data()) == 1 ? bytes : "";
}

std::string unpack_ip(std::string_view bytes) {
  std::array<char, INET6_ADDRSTRLEN> text{};
  if (bytes.size() == sizeof(in_addr)) inet_ntop(AF_INET, bytes.data(), text.data(), text.size());
  if (bytes.size() == sizeof(in6_addr)) inet_ntop(AF_INET6, bytes.data(), text.data(), text.size());
  return text.data();
}

bool is_private(const std::string& ip) {
  static constexpr std::array<std::pair<const char*, int>, 9> kRanges{{
      {"10.0.0.0", 8},
      {"172.16.0.0", 12},
      {"192.168.0.0", 16},
      {"100.64.0.0", 10},
      {"169.254.0.0", 16},
      {"127.0.0.0", 8},
      {"fc00::", 7},
      {"fe80::", 10},
      {"::1", 128},
  }};
  const std::string bytes = pack_ip(ip);
  return std::ranges::any_of(kRanges, [&](const auto& range) {
    const std::string start = pack_ip(range.first);
    bool is_inside = start.size() == bytes.size();
    for (int bit = 0; is_inside && bit < range.second; ++bit)
      is_inside = ((start[bit / 8] ^ bytes[bit / 8]) & (0x80 >> (bit % 8))) == 0;
    return is_inside;
  });
}

std::vector<Address> resolve(const Address& address, std::string& why) {
  const AddressList list = look_up(address, why);
  std::array<std::vector<Address>, 2> by_family;  // the resolver's first choice, and the other
  for (const addrinfo* next = list.get(); next != nullptr; next = next->ai_next) {
    std::vector<Address>& family = by_family.at(next->ai_family == list->ai_family ? 0 : 1);
    const std::optional<Address> one = numeric_form(next->ai_addr, next->ai_addrlen);
    if (one && std::ranges::count(family, *one) == 0) family.push_back(*one);
  }
  std::vector<Address> all;
  for (size_t index = 0; all.size() < by_family[0].size() + by_family[1].size(); ++index) {
    for (const std::vector<Address>& family : by_family) {
      if (index < family.size()) all.push_back(family[index]);
    }
  }
  return all;
}

Fd start_connecting(const Address& address, int& error) {
  return open_for(address, SOCK_STREAM, error, kConnect);
}

std::optional<std::string> source_towards(const Address& address) {
  std::string why;
  for (const Address& target : resolve(address, why)) {
    int error = 0;
    const Fd probe = open_for(target, SOCK_DGRAM, error, kConnect);
    if (is_shortage(error)) throw shortage_error(error);
    if (const std::optional<Address> source = Address::local_end(probe)) return source->host;
  }
  return std::nullopt;
}

std::vector<Fd> listen_on(std::span<const std::string> hosts, uint16_t& port) {
  std::string why;
  std::vector<Fd> listeners;
  const bool is_fixed = port != 0;
  const auto failure = [&] {
    return Error(Code::system,
                 fmt::format("cannot listen on {}: {}", Address{hosts[0], port}.to_string(), why));
  };
  for (const std::string& host : hosts) {
    std::vector<Address> own = resolve({host, port}, why);
    // Many machines resolve their own name to a loopback address. A user who gives that name wants
    // other hosts to connect.
    const auto is_local = [](const Address& one) { return is_loopback(one.host); };
    if (!is_loopback(host) && std::ranges::any_of(own, is_local)) own = {{kEveryAddress}};
    for (const Address& one : own) {
      int error = 0;
      if (Fd listener = listen_on_one({one.host, port}, error)) {
        port = Address::local_end(listener).value().port;
        listeners.push_back(std::move(listener));
        continue;
      }
      if (is_shortage(error)) throw shortage_error(error);
      why = std::generic_category().message(error);
      // Some clients would reach whoever has the port, and the others would reach us.
      if (error == EADDRINUSE && is_fixed) throw failure();
    }
  }
  if (listeners.empty()) throw failure();
  return listeners;
}

}  // namespace unisono::internal
