// The small messages that ranks send each other, apart from the data of collectives.
#pragma once

#include "shm/layout.hpp"

namespace unisono::internal {

enum class ControlKind : uint8_t {
  // Of sends and receives, for a RemoteChannel.
  envelope,  // a Cell, and an eager message's data
  slot,      // the data of the next slot of `fifo`
  receipt,   // a RemoteChannel::Receipt
  report,    // two Envelopes

  delivered,  // all of our data for one more collective has arrived
  question,   // how is your host? `value` is our RankState::last_call if we wait in that call, or 0
  answer,     // a RankSnapshot for each seat
  death,      // of the rank `value`
  failure,    // a PackedError
  heard,      // of the failure, and ours as a PackedError
  goodbye,
};

struct ControlHeader {
  ControlKind kind;
  uint8_t fifo = 0;
  std::array<uint8_t, 6> unused = {};
  uint64_t value = 0;
};

struct RankSnapshot {
  uint64_t last_call;
  Presence presence;
  bool blocked;
  bool in_call;
  bool stalled;  // its process has not run for a while
  uint8_t padding = 0;
};

}  // namespace unisono::internal
