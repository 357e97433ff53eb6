// Making one blocking collective on all the ranks that a caller holds.
#pragma once

#include <span>

#include "core/backend.hpp"

namespace unisono::internal {

// Runs `call(i)` for each of `ranks` at once, and throws the first error. If a thread cannot be
// started, that rank's group is failed so that the others do not wait for it.
void on_each_rank(std::string_view name, std::span<Backend* const> ranks,
                  FunctionRef<void(size_t)> call);

}  // namespace unisono::internal
