// Reduces with a user's own function, in the order of the reduction tree.
#pragma once

#include "core/custom_op.hpp"
#include "reduce/subtree.hpp"

namespace unisono::internal {

// Combines `bytes` of each source, from `offset`, and writes the result to every destination. A
// destination may be one of the sources. The sources are the values of `parts`, which together make
// up one node, or else of the ranks 0 and up. Throws `aborted` if the function throws.
void reduce_custom(const CustomOp& custom, std::span<const Subtree> parts,
                   std::span<const std::byte* const> sources, size_t offset,
                   std::span<const Destination> destinations, size_t bytes);

}  // namespace unisono::internal
