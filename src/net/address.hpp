// TCP addresses, and sockets on them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "net/socket.hpp"

namespace unisono::internal {

struct Address {
  // Reads "host:port" or "[::1]:port". Throws `invalid_argument`.
  static Address parse(std::string_view text);
  // The numeric addresses of a socket's two ends. A Unix socket has none.
  static std::optional<Address> local_end(const Fd& socket);
  static std::optional<Address> remote_end(const Fd& socket);

  std::string to_string() const;
  bool operator==(const Address&) const = default;

  std::string host;
  uint16_t port = 0;
};

// As a host to listen on: every address of this host, of both families.
inline constexpr const char* kEveryAddress = "::";

// The numeric addresses that `address` stands for, with the two families in turn. If there are
// none, sets `why`. That is no error here, because a container's name may start to resolve later.
std::vector<Address> resolve(const Address& address, std::string& why);

// Listens on each address of `hosts` that this host has. If `port` is 0, sets it to one that the
// system chose. Throws `system` if there is no such address, or if the port is taken.
std::vector<Fd> listen_on(std::span<const std::string> hosts, uint16_t& port);
inline std::vector<Fd> listen_on(Address& address) {
  return listen_on({&address.host, 1}, address.port);
}

// Starts to connect to a numeric address. On failure, returns an empty Fd and sets `error`.
Fd start_connecting(const Address& address, int& error);

// The local IP address from which this host would reach `address`, if there is a route. Sends no
// packet.
std::optional<std::string> source_towards(const Address& address);

// Whether `host` is a loopback address or "localhost". Makes no name lookup.
bool is_loopback(std::string_view host);

// Whether a numeric address is in a private, shared, link-local or loopback range.
bool is_private(const std::string& ip);

// The 4 or 16 bytes of a numeric address, or none if it is not one; and the reverse.
std::string pack_ip(const std::string& ip);
std::string unpack_ip(std::string_view bytes);

}  // namespace unisono::internal
