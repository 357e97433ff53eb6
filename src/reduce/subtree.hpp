// Parts of the pairwise tree, for reductions whose inputs are not all in one place.
#pragma once

#include <algorithm>
#include <bit>
#include <span>
#include <vector>

#include "reduce/reduce.hpp"

namespace unisono::internal {

// The ranks under one node of the tree.
struct Subtree {
  bool operator==(const Subtree&) const = default;

  int first;
  int count;
};

// Adds `next`, which lies after all of `forest`, and joins it with whatever it completes.
inline void grow(std::vector<Subtree>& forest, Subtree next, int ranks) {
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

// One reduction over a whole communicator.
struct Reducer {
  // A rank's input and the result have the caller's type, and all between that of the accumulator.
  DType type_of(Subtree node) const {
    return node.count == 1 || node.count == ranks ? dtype : accumulator_of(dtype);
  }

  // Reduces `count` elements of the partial results `parts`, from element `first`, to that of the
  // one node that they make up. `data` has a pointer for each.
  void fold(std::span<const Subtree> parts, std::span<const std::byte* const> data, size_t first,
            size_t count, std::byte* out) const;

  DType dtype;
  Op op;
  int ranks;
};

}  // namespace unisono::internal
