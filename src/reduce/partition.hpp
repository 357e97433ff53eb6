// A division of ranks into sets that reduce among themselves first, such as hosts or shared caches.
#pragma once

#include <span>
#include <vector>

#include "reduce/subtree.hpp"

namespace unisono::internal {

// A set's lowest rank is its leader, and sets are numbered in the order of their leaders.
// Immutable.
class Partition {
 public:
  // Ranks with equal `labels` share a set.
  explicit Partition(std::span<const int> labels);

  int ranks() const { return static_cast<int>(set_of_.size()); }
  int sets() const { return static_cast<int>(ranks_.size()); }
  int set_of(int rank) const { return set_of_[rank]; }
  // In ascending order.
  const std::vector<int>& ranks_in(int set) const { return ranks_[set]; }
  int leader_of(int set) const { return ranks_[set][0]; }

  // A piece is a largest subtree of the reduction tree whose ranks are all in one set. A set
  // contributes one partial result for each of its pieces. The list is in rank order.
  const std::vector<Subtree>& pieces() const { return pieces_; }
  // The pieces of `set`, as indices into pieces().
  const std::vector<int>& pieces_in(int set) const { return pieces_in_[set]; }

 private:
  std::vector<int> set_of_;
  std::vector<std::vector<int>> ranks_;
  std::vector<Subtree> pieces_;
  std::vector<std::vector<int>> pieces_in_;
};

}  // namespace unisono::internal
