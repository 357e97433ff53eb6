// Who is in a group, who has gone, and whether the group has failed.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include <unisono/communicator.hpp>

namespace unisono::internal {

struct Activity;
class Tracer;

// A rank goes from `absent` to `joined`, and then to either `left` or `dead`.
enum class Presence : uint32_t { absent, joined, left, dead };

// How far a rank has got towards a successor of its group. A shrink needs a majority of all ranks
// but those that are known to have ended as plain members: any other may have helped to start a
// successor, which may have outlived it.
enum class Commitment : uint8_t {
  member,
  voted,      // in the election of a shrink
  withdrawn,  // it was elected, but will not enter the successor
  moved_on,   // to the successor, or to the other side of a grow
};

// What this rank knows of its group without communicating.
struct GroupStatus {
  std::optional<Error> failure = {};  // the group's failure, if a rank has published one
  std::vector<int> gone = {};         // ranks that left or died, perhaps with their work done
  bool spans_hosts = false;
};

// How many collectives a rank has enqueued on GPU streams, and the number of the last one that has
// finished.
struct StreamProgress {
  uint64_t enqueued = 0;
  uint64_t finished = 0;
  bool is_replaying = false;  // a graph is inside a call that went to a vendor's library
};

// A backend's view of its group's failure state. Thread-safe.
class GroupHealth {
 public:
  // Fails the communicator on all ranks, unless it has failed already.
  virtual void fail(const Error& error) = 0;

  // The group's failure, if a rank has published one. Very cheap to call.
  virtual std::optional<Error> failure() = 0;
  // Implements Communicator::health. Returns the published failure, or else an error for a rank
  // that has died but that no call has needed yet.
  virtual std::optional<Error> check() = 0;
  virtual GroupStatus status() = 0;
  // Implements Communicator::late_ranks.
  virtual std::vector<int> late_ranks() = 0;
  // Tells the others that this rank only waits for its last receives, and will then leave. From now
  // on it counts as gone for every call but a send.
  virtual void announce_closing() = 0;
  // Whoever learns of this rank's end from now on learns its commitment too.
  virtual void announce(Commitment commitment) = 0;

  // Null until the rank has connected.
  virtual Activity* activity() = 0;
  virtual Statistics statistics() = 0;
  // Null unless UNISONO_TRACE is set.
  virtual const Tracer* tracer() { return nullptr; }

  // Ranks share their StreamProgress so that a GPU backend can tell which rank holds up a stream.
  // progress_of() returns nothing for a rank on another host.
  virtual void publish(StreamProgress /*own*/) {}
  virtual std::optional<StreamProgress> progress_of(int /*rank*/) { return std::nullopt; }

 protected:
  ~GroupHealth() = default;
};

}  // namespace unisono::internal
