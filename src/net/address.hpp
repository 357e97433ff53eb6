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

// If the port is 0, it becomes the one that the system chose. Throws `system`.
Fd listen_on(Address& address);

// Tries once, with each IP address that the name has.
Connection connect_to(const Address& address, const Deadline& deadline);

// connect_to() in two steps that do not wait, for a numeric address. `error` is 0 or the errno of
// the first. The second is for a socket that has become writable, and gives 0 or its errno.
Fd start_connecting(const Address& address, int& error);
int connection_error(const Fd& socket);

// The IP address from which this host would reach `address`, if it has a route. It sends nothing.
std::optional<std::string> source_towards(const Address& address);

// Whether `host` is a loopback address or "localhost". It resolves nothing.
bool is_loopback(std::string_view host);

}  // namespace unisono::internal
