// From ranks that have reached the bootstrap root to a group, on any number of hosts.
#pragma once

#include <memory>

#include "bootstrap/bootstrap.hpp"
#include "core/backend.hpp"

namespace unisono::internal {

// If it fails on one rank, all throw that cause.
std::unique_ptr<Backend> form_group(Attempt& attempt, Bootstrap& bootstrap);

}  // namespace unisono::internal
