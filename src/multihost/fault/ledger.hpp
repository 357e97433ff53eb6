// What one host knows of which ranks have gone, and on what evidence.
//
// A rank whose connection has broken counts as dead for the calls that need it, since those cannot
// go on. For a shrink, it may be alive behind a firewall. Only its lifeline, or the orderly end of
// its connection to a witness, shows that it has ended.
#pragma once

#include "multihost/net_staging.hpp"
#include "multihost/transport/control_message.hpp"

namespace unisono::internal {

// A view of the memory that the host's ranks share. Thread-safe.
class Ledger {
 public:
  Ledger(const Member& member, const HostMap& map, const NetStaging& staging)
      : member_(member), map_(map), staging_(staging) {}

  Presence presence_of(int rank) const;
  // The commitment at which `rank` has ended, if there is evidence that it has.
  std::optional<Commitment> last_commitment_of(int rank) const;
  // A host's lowest rank that has neither left nor died.
  std::optional<int> monitor_of(int host) const;

  // One for each rank that has gone.
  std::vector<Departure> departures() const;
  // Ignores one that is malformed, or that is about a rank of this host.
  void record(const Departure& departure) const;
  void record(int rank, Presence presence, std::optional<Commitment> last_commitment = {}) const {
    record({rank, presence, last_commitment ? static_cast<int>(*last_commitment) : -1});
  }

 private:
  const Member& member_;
  const HostMap& map_;
  const NetStaging& staging_;
};

}  // namespace unisono::internal
