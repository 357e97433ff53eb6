#pragma once

#include <memory>

#include "base/backend.hpp"
#include "local/team.hpp"

namespace unisono::internal {

// As Backend::split.
std::unique_ptr<Backend> split_team(Team& team, int color, int key, const Options& options,
                                    const Error* refusal);

}  // namespace unisono::internal
