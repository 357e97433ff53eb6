// The assignment of a communicator's ranks to hosts.
#pragma once

#include <span>
#include <vector>

#include "reduce/subtree.hpp"

namespace unisono::internal {

// A host's lowest rank is its leader, and hosts are numbered in the order of their leaders.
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

  // A piece is a largest subtree of the reduction tree whose ranks are all on one host. A host
  // contributes one partial result for each of its pieces. The list is in rank order.
  const std::vector<Subtree>& pieces() const { return pieces_; }
  // The pieces of `host`, as indices into pieces().
  const std::vector<int>& pieces_on(int host) const { return pieces_on_[host]; }

 private:
  std::vector<int> host_of_;
  std::vector<std::vector<int>> ranks_;
  std::vector<Subtree> pieces_;
  std::vector<std::vector<int>> pieces_on_;
  int fewest_ranks_;
};

}  // namespace unisono::internal
