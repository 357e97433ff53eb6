// Allocating a symmetric array. Each host gets memory for the copies of its own ranks.
#pragma once

#include "core/one_sided.hpp"
#include "core/steps.hpp"
#include "shm/team.hpp"

namespace unisono::internal {

// Implements OneSided::allocate. `steps` run on the whole communicator, not only on this host.
std::unique_ptr<Allocation> allocate_together(Team& team, const Steps& steps, size_t count,
                                              DType dtype, const Error* refusal);

// The error for a rank whose copy is on another host.
Error out_of_reach_error(int rank);

}  // namespace unisono::internal
