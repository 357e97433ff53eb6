// Builds a CliqueId, and reads its parts: a join token and, optionally, the bootstrap root's
// address.
#pragma once

#include <unisono/clique.hpp>

#include "net/address.hpp"
#include "net/unix_socket.hpp"

namespace unisono::internal {

// Throws `invalid_argument` unless the bytes came from CliqueId::create().
JoinToken token_in(const CliqueId& id);
// The address of the bootstrap root, if the id was made for ranks on several hosts.
std::optional<Address> root_address_in(const CliqueId& id);
CliqueId id_of(const JoinToken& token, const std::optional<Address>& root_address = std::nullopt);

// Derives an id, which is the same in every process that knows `job` and `secret`. The token's
// socket name, which anyone on the host can list, reveals nothing about `secret`.
CliqueId derive_id(const std::string& job, const std::string& secret);

}  // namespace unisono::internal
