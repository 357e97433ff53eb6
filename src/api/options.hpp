// Validates a user's Options, and applies the environment to them.
#pragma once

#include <optional>

#include <unisono/error.hpp>
#include <unisono/options.hpp>

#include "bootstrap/attempt.hpp"

namespace unisono::internal {

void check_device(int device);

// Sets `resolved` to `given` with the environment applied. Returns an error if the options are
// invalid. Even then `resolved` has a usable time-out, for the wait in which the other ranks are
// told of the error.
std::optional<Error> resolve_options(const Options& given, Options& resolved);

// Starts one rank's attempt to connect. Invalid options become the attempt's `refusal`, the error
// that it reports to the other ranks.
Attempt start_attempt(int rank, int size, const Options& options);

}  // namespace unisono::internal
