// What is inside a CliqueId.
#pragma once

#include <unisono/clique.hpp>

#include "net/address.hpp"
#include "net/unix_socket.hpp"

namespace unisono::internal {

// Throws `invalid_argument` unless the bytes came from CliqueId::create().
JoinToken token_in(const CliqueId& id);
// Where its ranks meet, if they may be on several hosts.
std::optional<Address> root_address_in(const CliqueId& id);
CliqueId id_of(const JoinToken& token, const std::optional<Address>& root_address = std::nullopt);

// The id that all who know `job` and `secret` arrive at. Its public name tells nothing of `secret`.
CliqueId derive_id(const std::string& job, const std::string& secret);

}  // namespace unisono::internal
