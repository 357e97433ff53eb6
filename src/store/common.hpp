// The argument checks and the server address lookup that the stores share.
#pragma once

#include <optional>
#include <string_view>

#include <unisono/store.hpp>

#include "net/connection.hpp"

namespace unisono::internal {

// Throws `invalid_argument` if the key or the value is longer than Store allows.
void check_entry(std::string_view key, std::string_view value = {});

// Those of a TCP store. Throws `invalid_argument` unless the token has 1 byte to 1 KiB.
Credentials store_credentials(std::string_view token);

// A base class of the stores that may be reached over TCP.
class Addressed {
 public:
  virtual std::optional<Address> address() const = 0;
  // Whether the latest try to connect found no server.
  virtual bool is_absent() const = 0;
  virtual std::string token() const { return ""; }

 protected:
  ~Addressed() = default;
};

// The address of the server, if `store` is a TCP store. The bootstrap prefers the network interface
// that leads to that address.
inline std::optional<Address> server_address_of(const Store& store) {
  const auto* addressed = dynamic_cast<const Addressed*>(&store);
  return addressed != nullptr ? addressed->address() : std::nullopt;
}

}  // namespace unisono::internal
