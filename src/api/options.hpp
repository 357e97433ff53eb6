#pragma once

#include <optional>

#include <unisono/error.hpp>
#include <unisono/options.hpp>

namespace unisono::internal {

void check_device(int device);

// Applies the environment to `given`. If they are bad it says why, and `settled` is still fit to
// wait with while the other ranks are told.
std::optional<Error> settle(const Options& given, Options& settled);

}  // namespace unisono::internal
