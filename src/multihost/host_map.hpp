// The assignment of a communicator's ranks to hosts.
#pragma once

#include "reduce/partition.hpp"

namespace unisono::internal {

// A Partition whose sets are hosts.
class HostMap : public Partition {
 public:
  using Partition::Partition;

  int hosts() const { return sets(); }
  int host_of(int rank) const { return set_of(rank); }
  const std::vector<int>& ranks_on(int host) const { return ranks_in(host); }
  const std::vector<int>& pieces_on(int host) const { return pieces_in(host); }
};

}  // namespace unisono::internal
