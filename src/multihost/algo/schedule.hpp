// Which host sends what to which. These are pure functions.
#pragma once

#include <optional>
#include <vector>

#include "core/function_ref.hpp"
#include "multihost/host_map.hpp"

namespace unisono::internal {

// ---- The opening of every call, in which each host comes to know what all hosts know.

struct Step {
  int peer;
  bool sends;  // all that it knows so far
  bool receives;
  bool is_final;  // what it receives is everything, its own part included
};

// Recursive doubling. The hosts past a power of two hand their part to a neighbour first, and are
// told the result last.
std::vector<Step> doubling_steps(int host, int hosts);

// The most partial results of a reduction that one of those steps carries.
size_t most_partials_in_a_step(const HostMap& map);

// ---- Large calls, a chunk at a time. Each host owns a slice of the chunk.

// Host h owns the elements from bounds[h] up to bounds[h + 1].
struct Slices {
  // As equal as can be. `idle` gets none.
  static Slices even(size_t count, int hosts, std::optional<int> idle = std::nullopt);

  size_t first(int host) const { return bounds[host]; }
  size_t count(int host) const { return bounds[host + 1] - bounds[host]; }

  std::vector<size_t> bounds;
};

// The slice of `owner`, which is never empty.
struct Message {
  int peer;
  bool is_send;
  int owner;
  int piece = 0;  // whose partial result it is of, in to_owners()
};

using Post = FunctionRef<void(const Message&)>;

// Each of these is one step, whose messages travel at once. Two hosts list theirs in the same
// order.

// Every owner gets its slice of every partial result.
void to_owners(const HostMap& map, int host, const Slices& slices, Post post);
// Every owner gets its slice from `root`.
void from_root(int host, int root, const Slices& slices, Post post);
// Every host that `wants` them gets the slices of all owners.
void from_owners(int host, const Slices& slices, FunctionRef<bool(int)> wants, Post post);

}  // namespace unisono::internal
