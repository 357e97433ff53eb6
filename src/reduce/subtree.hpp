// Subtrees of the pairwise reduction tree, for reductions whose inputs are on several hosts.
#pragma once

#include <algorithm>
#include <bit>
#include <span>
#include <vector>

#include "core/custom_op.hpp"
#include "reduce/reduce.hpp"

namespace unisono::internal {

// The ranks under one node of the tree.
struct Subtree {
  bool operator==(const Subtree&) const = default;

  int first;
  int count;
};

// Appends `next`, whose ranks come after all those in `forest`. While the last two subtrees are
// siblings, replaces them with their parent.
inline void append_subtree(std::vector<Subtree>& forest, Subtree next, int ranks) {
  for (; !forest.empty(); forest.pop_back()) {
    const auto [first, count] = forest.back();
    const bool is_left_child =
        std::has_single_bit(static_cast<unsigned>(count)) && first % (2 * count) == 0;
    if (!is_left_child || next != Subtree{first + count, std::min(count, ranks - first - count)})
      break;
    next = {first, count + next.count};
  }
  forest.push_back(next);
}

// How many of `parts`, two or more that make up one node, are under the node's left child.
inline size_t parts_on_left(std::span<const Subtree> parts) {
  const unsigned ranks = parts.back().first + parts.back().count - parts[0].first;
  const int middle = parts[0].first + static_cast<int>(std::bit_floor(ranks - 1));
  return std::ranges::lower_bound(parts, middle, {}, &Subtree::first) - parts.begin();
}

// One reduction over a whole communicator.
struct Reducer {
  // The dtype of a node's value. Leaves and the root have the caller's dtype, and the partial
  // results between them have the accumulator's.
  DType type_of(Subtree node) const {
    return node.count == 1 || node.count == ranks ? dtype : accumulator_of(dtype);
  }

  size_t element_bytes(Subtree node) const {
    return custom != nullptr ? custom->element_bytes : size_of(type_of(node));
  }

  // Combines the partial results of `parts`, which together make up one node, into that node's
  // value. `data` has a pointer for each part. Covers `count` elements, starting at element
  // `first`.
  void fold(std::span<const Subtree> parts, std::span<const std::byte* const> data, size_t first,
            size_t count, std::byte* out) const;

  DType dtype;
  Op op;
  int ranks;
  const CustomOp* custom = nullptr;  // if set, it replaces `dtype` and `op`
};

}  // namespace unisono::internal
