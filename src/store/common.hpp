// What the stores share.
#pragma once

#include <optional>
#include <string_view>

#include <unisono/store.hpp>

#include "net/address.hpp"

namespace unisono::internal {

// Throws `invalid_argument` if either is past its limit in Store.
void check_entry(std::string_view key, std::string_view value = {});

// Throws `invalid_argument` unless the token of a TCP store has 1 byte to 1 KiB.
void check_token(std::string_view token);

// A store that is reached over TCP has this as a base.
class Addressed {
 public:
  virtual std::optional<Address> address() const = 0;

 protected:
  ~Addressed() = default;
};

// Where a TCP store's server is. The bootstrap prefers the network interface that leads there.
inline std::optional<Address> server_address_of(const Store& store) {
  const auto* addressed = dynamic_cast<const Addressed*>(&store);
  return addressed != nullptr ? addressed->address() : std::nullopt;
}

}  // namespace unisono::internal
