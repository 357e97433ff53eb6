// What is inside a CliqueId.
#pragma once

#include <unisono/connect.hpp>

#include "local/unix_socket.hpp"

namespace unisono::internal {

// Throws `invalid_argument` unless the bytes came from CliqueId::create().
Invitation invitation_in(const CliqueId& id);

}  // namespace unisono::internal
