// The messages that ranks on different hosts exchange as control traffic. Each is a ControlHeader
// and a body.
#pragma once

#include "shm/layout.hpp"

namespace unisono::internal {

enum class ControlKind : uint8_t {
  // Handled by a RemoteChannel. These kinds must come first.
  credit,    // `value` is the RemoteChannel's total of credit returned
  mismatch,  // two Envelopes: what was sent, and what the receive wanted

  status_request,  // `value` is the RankState::last_call that the sender waits in, or 0
  status_reply,    // a RankSnapshot for each rank of the sender's host
  death,           // rank `value` has died
  failure,         // the group has failed; the body is a PackedError
  failure_ack,     // acknowledges `failure`; the body is the sender's own PackedError
  leaving,         // the sender is closing its communicator, and has not died
};

struct ControlHeader {
  ControlKind kind;
  std::array<uint8_t, 7> unused = {};
  uint64_t value = 0;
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
