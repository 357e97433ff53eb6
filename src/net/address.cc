// Parsing and resolving TCP addresses, and listening on or connecting to them.
#include "net/address.hpp"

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
#include "net/socket.hpp"

namespace unisono::internal {
namespace {

using Candidates = std::unique_ptr<addrinfo, decltype([](addrinfo* list) { freeaddrinfo(list); })>;

// On failure, returns null and sets `why`. Failure is not an error here, because a host name, such
// as a container's, may start to resolve later.
Candidates resolve(const Address& address, std::string& why) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = AI_NUMERICSERV;
  addrinfo* list = nullptr;
  const int status =
      getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &list);
  if (status != 0) why = gai_strerror(status);
  return Candidates(list);
}

// The local or peer address of `socket`. A sockaddr_in6 also holds an IPv4 address, whose port is
// at the same offset.
sockaddr_in6 name_of(const Fd& socket, decltype(getsockname) query) {
  sockaddr_in6 name{};
  socklen_t length = sizeof(name);
  query(socket.get(), reinterpret_cast<sockaddr*>(&name), &length);
  return name;
}

std::string numeric_host_of(const void* address, socklen_t length) {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(static_cast<const sockaddr*>(address), length, text.data(), text.size(), nullptr, 0,
              NI_NUMERICHOST);
  return text.data();
}

// dial() and finish_connecting() return 0 on success, or else an errno value.
int dial(const Fd& socket, const addrinfo& candidate) {
  const bool started = connect(socket.get(), candidate.ai_addr, candidate.ai_addrlen) == 0;
  return started || errno == EINPROGRESS ? 0 : errno;
}

int finish_connecting(const Fd& socket, const addrinfo& candidate, const Deadline& deadline) {
  if (const int error = dial(socket, candidate); error != 0) return error;
  return await_socket(socket, POLLOUT, deadline) ? connection_error(socket) : ETIMEDOUT;
}

}  // namespace

Fd start_connecting(const Address& address, int& error) {
  std::string why;
  const Candidates candidates = resolve(address, why);
  Fd socket = candidates ? open_socket(candidates->ai_family, SOCK_STREAM) : Fd();
  error = !candidates ? EINVAL : socket ? dial(socket, *candidates) : errno;
  return socket;
}

int connection_error(const Fd& socket) {
  int error = 0;
  socklen_t length = sizeof(error);
  getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &length);
  // If nobody listens on a local port, the kernel may pick that same port as the client's source
  // port, and the socket then connects to itself. Treat that as a refusal.
  const sockaddr_in6 ours = name_of(socket, getsockname);
  const sockaddr_in6 theirs = name_of(socket, getpeername);
  return error == 0 && std::memcmp(&ours, &theirs, sizeof(ours)) == 0 ? ECONNREFUSED : error;
}

Address Address::parse(std::string_view text) {
  constexpr size_t kLongestHost = 255;
  const size_t colon = text.rfind(':');
  std::string_view host = text.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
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
  return host == "localhost" || host == "::1" || host.starts_with("127.");
}

std::optional<std::string> source_towards(const Address& address) {
  std::string why;
  const Candidates candidates = resolve(address, why);
  for (const addrinfo* next = candidates.get(); next != nullptr; next = next->ai_next) {
    const Fd probe = open_socket(next->ai_family, SOCK_DGRAM);
    if (!probe && is_shortage(errno)) throw shortage_error();
    if (!probe || connect(probe.get(), next->ai_addr, next->ai_addrlen) != 0) continue;
    const sockaddr_in6 own = name_of(probe, getsockname);
    return numeric_host_of(&own, next->ai_addrlen);
  }
  return std::nullopt;
}

bool is_tentative(const std::string& ip) {
  std::string why;
  const Candidates own = resolve({ip, 0}, why);
  const Fd probe = own ? open_socket(own->ai_family, SOCK_DGRAM) : Fd();
  return probe && bind(probe.get(), own->ai_addr, own->ai_addrlen) != 0 && errno == EADDRNOTAVAIL;
}

Fd listen_on(Address& address) {
  std::string why;
  Candidates candidates = resolve(address, why);
  // Many machines resolve their own host name to a loopback address. A user who gives that name
  // wants other hosts to connect, so listen on all interfaces.
  if (candidates && !is_loopback(address.host) &&
      is_loopback(numeric_host_of(candidates->ai_addr, candidates->ai_addrlen))) {
    const bool has_ipv6 = static_cast<bool>(open_socket(AF_INET6, SOCK_STREAM));
    candidates = resolve({has_ipv6 ? "::" : "0.0.0.0", address.port}, why);
  }
  for (const addrinfo* next = candidates.get(); next != nullptr; next = next->ai_next) {
    Fd listener = open_socket(next->ai_family, SOCK_STREAM);
    const int on = 1;
    if (listener) setsockopt(listener.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
    // A new IPv6 address cannot be bound otherwise until duplicate address detection has ended.
    if (listener && next->ai_family == AF_INET6 &&
        Interface::is_own_address(numeric_host_of(next->ai_addr, next->ai_addrlen)))
      setsockopt(listener.get(), IPPROTO_IP, IP_FREEBIND, &on, sizeof(on));
    if (listener && bind(listener.get(), next->ai_addr, next->ai_addrlen) == 0 &&
        listen(listener.get(), SOMAXCONN) == 0) {
      address.port = ntohs(name_of(listener, getsockname).sin6_port);
      return listener;
    }
    const int number = errno;
    if (is_shortage(number)) throw shortage_error(number);
    why = std::generic_category().message(number);
    if (number == EADDRINUSE) break;  // clients would try the address in use before the others
  }
  throw Error(Code::system, fmt::format("cannot listen on {}: {}", address.to_string(), why));
}

Connection connect_to(const Address& address, const Deadline& deadline) {
  Connection result;
  const Candidates candidates = resolve(address, result.why);
  for (const addrinfo* next = candidates.get(); next != nullptr; next = next->ai_next) {
    Fd socket = open_socket(next->ai_family, SOCK_STREAM);
    if (!socket && errno != EAFNOSUPPORT) throw os_error("cannot open a socket");
    const int error = socket ? finish_connecting(socket, *next, deadline) : EAFNOSUPPORT;
    if (error == 0) return {std::move(socket)};
    result.is_refused = error == ECONNREFUSED;
    result.why = std::generic_category().message(error);
  }
  return result;
}

}  // namespace unisono::internal
