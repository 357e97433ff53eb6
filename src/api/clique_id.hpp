// What is inside a CliqueId.
#pragma once

#include <unisono/clique.hpp>

#include "base/unix_socket.hpp"

namespace unisono::internal {

// Throws `invalid_argument` unless the bytes came from CliqueId::create().
Invitation invitation_in(const CliqueId& id);

// The id that all who know `job` and `secret` arrive at. Its public name tells nothing of `secret`.
CliqueId derive_id(const std::string& job, const std::string& secret);

}  // namespace unisono::internal
