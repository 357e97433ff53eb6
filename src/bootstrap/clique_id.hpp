// Builds a CliqueId, and reads its parts: a join token and, optionally, the bootstrap root's
// addresses.
#pragma once

#include <unisono/clique.hpp>

#include "net/address.hpp"
#include "net/unix_socket.hpp"

namespace unisono::internal {

// Throws `invalid_argument` unless the bytes came from CliqueId::create().
JoinToken token_in(const CliqueId& id);
// The addresses of the bootstrap root, if the id was made for ranks on several hosts.
std::vector<Address> root_addresses_in(const CliqueId& id);
// `root` has numeric addresses with one port. At least the first four fit.
CliqueId id_of(const JoinToken& token, std::span<const Address> root = {});

// An id that was read from a store is no more secret than that store. This marks it so, and drops
// whatever else a stranger may have written into it.
CliqueId as_from_a_store(const CliqueId& id);
bool is_from_a_store(const CliqueId& id);

// Derives an id, which is the same in every process that knows `job` and `secret`. The token's
// socket name, which anyone on the host can list, reveals nothing about `secret`.
CliqueId derive_id(const std::string& job, const std::string& secret);

}  // namespace unisono::internal
