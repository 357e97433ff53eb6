// What happens when the ranks' descriptions of a call are not all alike.
#pragma once

#include <span>
#include <string>

#include "core/call.hpp"
#include "shm/team.hpp"

namespace unisono::internal {

// One rank's description of its call.
struct CallDescriptor {
  Signature signature;
  uint64_t block_bytes;
  uint64_t checksum;
};

// What one rank sends to another, and expects from it: bytes, or for a permute 1 or 0.
struct Traffic {
  uint64_t sent;
  uint64_t expected;
};

// The ranks of a call. All make the same requests of it, so it may answer with a collective.
class PeerCalls {
 public:
  virtual int size() const = 0;
  virtual int rank_of(int rank) const { return rank; }
  virtual CallDescriptor descriptor(int rank) const = 0;
  virtual Error refusal(int rank) = 0;
  // Every rank shows its traffic with each peer, and can then read that of any.
  virtual void show(std::span<const Traffic> own) = 0;
  virtual Traffic traffic(int rank, int peer) const = 0;

 protected:
  ~PeerCalls() = default;
};

// Throws a Rejection that says who differs in what. If the calls match after all, it returns
// whether the algorithms do too. All ranks read the same claims, so all come to the same end.
bool check_calls_match(const Team& team, PeerCalls& peers, const Call& call);
// With the claims in the flags of a call's first round.
bool check_calls_match(Team& team, const Round& round, const Call& call);

// Takes the turn of a call that has a refusal, and throws the Rejection that the others do.
[[noreturn]] void refuse(Team& team, const Call& call);

}  // namespace unisono::internal
