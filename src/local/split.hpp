#pragma once

#include <memory>

#include "local/backend.hpp"

namespace unisono::internal {

// As Backend::split.
std::unique_ptr<LocalBackend> split_team(Team& team, int color, int key, const Options& options,
                                         const Error* refusal);

}  // namespace unisono::internal
