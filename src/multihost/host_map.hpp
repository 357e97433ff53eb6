#pragma once

#include <span>
#include <vector>

#include "reduce/subtree.hpp"

namespace unisono::internal {

// Which ranks each host has. Hosts are in the order of their first ranks, which lead them.
// Immutable.
class HostMap {
 public:
  // Ranks with equal `labels` share a host.
  explicit HostMap(std::span<const int> labels);

  int ranks() const { return static_cast<int>(host_of_.size()); }
  int hosts() const { return static_cast<int>(ranks_.size()); }
  int host_of(int rank) const { return host_of_[rank]; }
  // In ascending order.
  const std::vector<int>& ranks_on(int host) const { return ranks_[host]; }
  int leader_of(int host) const { return ranks_[host][0]; }
  int fewest_ranks() const { return fewest_ranks_; }

  // The largest parts of the reduction tree that lie on one host each, in rank order. A host
  // contributes one partial result for each of its own.
  const std::vector<Subtree>& pieces() const { return pieces_; }
  // Indices into that.
  const std::vector<int>& pieces_on(int host) const { return pieces_on_[host]; }

 private:
  std::vector<int> host_of_;
  std::vector<std::vector<int>> ranks_;
  std::vector<Subtree> pieces_;
  std::vector<std::vector<int>> pieces_on_;
  int fewest_ranks_;
};

}  // namespace unisono::internal
