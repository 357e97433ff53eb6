#pragma once

#include "core/one_sided.hpp"
#include "shm/team.hpp"

namespace unisono::internal {

// As OneSided::allocate.
std::unique_ptr<Allocation> allocate_together(Team& team, size_t count, DType dtype,
                                              const Error* refusal);

}  // namespace unisono::internal
