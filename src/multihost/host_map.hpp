// The assignment of a communicator's ranks to hosts.
#pragma once

#include <set>

#include "reduce/partition.hpp"

namespace unisono::internal {

struct HostSize {
  auto operator<=>(const HostSize&) const = default;

  size_t ranks;
  size_t pieces;
};

// A Partition whose sets are hosts.
class HostMap : public Partition {
 public:
  explicit HostMap(std::span<const int> labels) : Partition(labels) {
    for (int host = 0; host < hosts(); ++host) sizes_.insert(size_of_host(host));
  }

  int hosts() const { return sets(); }
  int host_of(int rank) const { return set_of(rank); }
  const std::vector<int>& ranks_on(int host) const { return ranks_in(host); }
  const std::vector<int>& pieces_on(int host) const { return pieces_in(host); }

  HostSize size_of_host(int host) const { return {ranks_on(host).size(), pieces_on(host).size()}; }
  // Each size that some host has.
  const std::set<HostSize>& sizes() const { return sizes_; }
  size_t most_ranks() const { return sizes_.rbegin()->ranks; }

 private:
  std::set<HostSize> sizes_;
};

}  // namespace unisono::internal
