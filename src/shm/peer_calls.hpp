// What every rank passed to a call, for the diagnosis once the ranks have found that calls differ.
#pragma once

#include <span>

#include "core/call.hpp"
#include "shm/team.hpp"

namespace unisono::internal {

// One rank's description of its call.
struct CallDescriptor {
  Signature signature;
  uint64_t block_bytes;
  uint64_t checksum;
};

// Access to what every rank passed to a call. All ranks call these methods in the same order, so an
// implementation may use a collective to answer.
class PeerCalls {
 public:
  virtual int size() const = 0;
  virtual int rank_of(int rank) const { return rank; }
  virtual CallDescriptor descriptor(int rank) const = 0;
  virtual Error refusal(int rank) = 0;
  // An all-gather of details that the descriptors lack. Every rank passes as many bytes. Afterwards
  // details_of() can read any rank's, until the next exchange.
  virtual void exchange_details(ConstBytes own) = 0;
  virtual const std::byte* details_of(int rank) const = 0;

 protected:
  ~PeerCalls() = default;
};

// Has the team's Diagnosis compare the calls of one host, whose descriptors are in the flags of the
// call's first `round`.
bool compare_first_flags(Team& team, const Round& round, const Call& call);

// Takes part in the first round of a call whose arguments are invalid on this rank, to pass the
// error on. Throws the same Rejection as the other ranks.
[[noreturn]] void refuse(Team& team, const Call& call);

}  // namespace unisono::internal
