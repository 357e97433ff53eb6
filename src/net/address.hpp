// TCP addresses, and sockets on them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "net/socket.hpp"

namespace unisono::internal {

struct Address {
  // Reads "host:port" or "[::1]:port". Throws `invalid_argument`.
  static Address parse(std::string_view text);
  std::string to_string() const;

  std::string host;
  uint16_t port = 0;
};

// If `address.port` is 0, sets it to the port that the system chose. Throws `system`.
Fd listen_on(Address& address);

// Makes one attempt at each IP address that the host name resolves to.
Connection connect_to(const Address& address, const Deadline& deadline);

// A non-blocking connect_to() for a numeric address. start_connecting() sets `error` to 0 or an
// errno value. Once the socket is writable, connection_error() gives the outcome in the same form.
Fd start_connecting(const Address& address, int& error);
int connection_error(const Fd& socket);

// The local IP address from which this host would reach `address`, if there is a route. Sends no
// packet.
std::optional<std::string> source_towards(const Address& address);

// Whether this host's numeric address `ip` cannot be bound yet, as during IPv6's duplicate address
// detection.
bool is_tentative(const std::string& ip);

// Whether `host` is a loopback address or "localhost". Makes no name lookup.
bool is_loopback(std::string_view host);

}  // namespace unisono::internal
