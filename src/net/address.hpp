// TCP addresses, and sockets on them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include <unisono/store.hpp>

#include "core/deadline.hpp"
#include "os/handles.hpp"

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

// One try. Nothing if nobody answered in time, and then `why` says what happened.
Fd connect_to(const Address& address, const Deadline& deadline, std::string& why);

// Whether that `why`, or a message that ends in it, says that nobody listens there.
bool tells_of_refusal(std::string_view text);

// connect_to() in two steps, for a numeric address. `error` is 0, or why the first failed. The
// second is for a socket that has become writable, and gives 0 or why it is not connected.
Fd start_connecting(const Address& address, int& error);
int connection_error(const Fd& socket);

// Sends small frames at once.
void disable_nagle(const Fd& socket);

// The number of this host's own address on the way to `address`, if there is a way. It sends
// nothing.
std::optional<std::string> source_towards(const Address& address);

// Whether this is a number or the name of the loopback interface. It resolves nothing.
bool is_loopback(std::string_view host);

// A store that is reached over TCP has this as a base.
class Addressed {
 public:
  virtual std::optional<Address> address() const = 0;

 protected:
  ~Addressed() = default;
};

std::optional<Address> address_of(const Store& store);

}  // namespace unisono::internal
