// The messages that ranks on different hosts exchange as control or witness traffic. Each is a
// ControlHeader and a body.
#pragma once

#include "shm/layout.hpp"

namespace unisono::internal {

enum class ControlKind : uint8_t {
  credit,          // `value` is a RemoteChannel's total of credit returned
  status_request,  // `value` is the RankState::last_call that the sender waits in, or 0; then its
                   // ticks()
  status_reply,    // a LastMotion, and a RankSnapshot for each rank of the sender's host
  departures,      // a Departure for each of some ranks
  failure,         // the group has failed; the body is a PackedError
  failure_ack,     // the same, but needs no answer. It acknowledges `failure`
  commitment,      // to a witness: `value` is the sender's new Commitment
  left_out,        // to a witness: the sender goes on in a new group, without it
};

struct ControlHeader {
  ControlKind kind;
  std::array<uint8_t, 7> unused = {};
  uint64_t value = 0;
};

// What is known of a rank that has gone.
struct Departure {
  bool operator==(const Departure&) const = default;

  int32_t rank;
  Presence presence;
  // A Commitment, if there is evidence that the rank has ended there. Otherwise it may only be out
  // of reach, and this is -1.
  int32_t last_commitment;
};

struct RankSnapshot {
  uint64_t last_call;
  Presence presence;
  bool blocked;
  bool in_call;
  bool stalled;  // the rank's process has not run for a while
  bool is_closing;
};

}  // namespace unisono::internal
