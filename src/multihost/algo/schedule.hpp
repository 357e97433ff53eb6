// The communication patterns between hosts, as pure functions: which host sends what to which.
#pragma once

#include <optional>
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

// ---- Large calls, a chunk at a time. Each host owns a slice of the chunk.

// Host h owns the elements from bounds[h] up to bounds[h + 1].
struct Slices {
  // Splits `count` elements as evenly as possible. The host `idle` gets none.
  static Slices even(size_t count, int hosts, std::optional<int> idle = std::nullopt);

  size_t first(int host) const { return bounds[host]; }
  size_t count(int host) const { return bounds[host + 1] - bounds[host]; }

  std::vector<size_t> bounds;
};

// One send or receive of the slice that the host `owner` owns. The slice is never empty.
struct Message {
  int peer;
  bool is_send;
  int owner;
  int piece = 0;  // in to_owners(), the piece whose partial result the slice belongs to
};

using Post = FunctionRef<void(const Message&)>;

// Each function below posts the messages of one step, which are all in flight together. Any two
// hosts post the messages between them in the same order, so sends match receives.

// Every owner gets its slice of every partial result.
void to_owners(const HostMap& map, int host, const Slices& slices, Post post);
// Every owner gets its slice from `root`.
void from_root(int host, int root, const Slices& slices, Post post);
// Every host for which `wants` holds gets the slices of all owners.
void from_owners(int host, const Slices& slices, FunctionRef<bool(int)> wants, Post post);

}  // namespace unisono::internal
