#pragma once

#include <optional>

#include <unisono/error.hpp>
#include <unisono/options.hpp>

#include "bootstrap/attempt.hpp"

namespace unisono::internal {

void check_device(int device);

// Applies the environment to `given`. If they are bad it says why, and `resolved` is still fit to
// wait with while the other ranks are told.
std::optional<Error> resolve_options(const Options& given, Options& resolved);

// Starts one rank's try at connecting. Bad options become its refusal.
Attempt start_attempt(int rank, int size, const Options& options);

}  // namespace unisono::internal
