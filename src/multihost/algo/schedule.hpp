// The communication patterns between hosts, as pure functions: which host sends what to which.
#pragma once

#include <map>
#include <vector>

#include "core/function_ref.hpp"
#include "multihost/host_map.hpp"

namespace unisono::internal {

// ---- Recursive doubling, after which every host holds the merged call summary.

struct Step {
  int peer;
  bool sends;  // this host's summary, as merged so far
  bool receives;
  bool is_final;  // the received summary is complete, this host's part included
};

// The steps that `host` takes. If the number of hosts is not a power of two, each surplus host
// first hands its part to a neighbour, and receives the result from that neighbour at the end.
std::vector<Step> doubling_steps(int host, int hosts);

// The most partial results of a reduction that any one of doubling_steps() carries.
size_t most_partials_in_a_step(const HostMap& map);

// ---- Large calls. The data is cut into slices, and each slice travels along a tree of hosts whose
// root is the slice's owner.

// At level 0 each host is a group of its own. A group of level 1 has 8 consecutive hosts, and each
// level above joins 4 groups, until one has all hosts. One host of a group, its holder, handles a
// slice for the whole group. Slices with neighbouring owners have different holders, which spreads
// the work, and no slice is ever cut, so messages keep their size as hosts are added.
class HostTree {
 public:
  static constexpr int kFirstRadix = 8;
  static constexpr int kRadix = 4;

  explicit HostTree(const HostMap& map);

  const HostMap& map() const { return map_; }
  int top_level() const { return static_cast<int>(levels_.size()) - 1; }

  // In these three, the group is the one that has `host` at `level`.
  int holder(int level, int host, int owner) const;
  // The partial results that the group's ranks reduce to, in rank order.
  const std::vector<Subtree>& partials(int level, int host) const {
    return levels_[level].partials[host / levels_[level].span];
  }
  // Calls `visit` with the first host of each of the group's parts, one level down.
  void for_each_part(int level, int host, FunctionRef<void(int)> visit) const;

  // At most how many partial results of one slice each a host receives or computes, over all
  // levels, for `slices` slices with consecutive owners. The final results are not counted.
  size_t most_partials_held(size_t slices) const;

 private:
  struct Level {
    int span = 1;  // hosts in each group but the last
    std::vector<std::vector<Subtree>> partials = {};
    std::map<int, size_t> held_by_size = {};  // most_partials_held(1), by the size of the group
  };

  int first_host(int level, int host) const { return host - (host % levels_[level].span); }
  int group_size(int level, int host) const {
    return std::min(levels_[level].span, map_.hosts() - first_host(level, host));
  }

  const HostMap& map_;
  std::vector<Level> levels_;
};

// A run of elements within a chunk.
struct Slice {
  int owner;
  size_t first;
  size_t count;
};

// One step of a slice's way.
struct Phase {
  enum class Kind : uint8_t {
    up,         // partial results go from the holders one level down to the holder at `level`
    down,       // the result goes the other way
    from_root,  // the call's root sends to the owner
    to_root,    // the owner sends to the call's root
  };

  Kind kind;
  int level = 0;
};

// One send or receive. It is never empty.
struct Message {
  int peer;
  bool is_send;
  size_t slice;
  Subtree part = {};  // on the way up: which partial result
};

// Lists the messages of `host` in one phase. Any two hosts list the messages between them in the
// same order, so sends match receives. `root` is the host of the call's root, or else -1. On the
// way down it gets nothing, since it has the data.
void for_each_message(const HostTree& tree, Phase phase, int host, int root,
                      std::span<const Slice> slices, FunctionRef<void(const Message&)> visit);

}  // namespace unisono::internal
