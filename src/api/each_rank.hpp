// Makes one blocking collective call on all the ranks that a caller holds.
#pragma once

#include <span>

#include "core/backend.hpp"

namespace unisono::internal {

// Runs `call(i)` for all of `ranks` concurrently, and throws the first error in their order. If a
// rank's thread cannot be started, its group is failed so that the other ranks do not wait for it.
void on_each_rank(std::string_view name, std::span<Backend* const> ranks,
                  FunctionRef<void(size_t)> call);

}  // namespace unisono::internal
