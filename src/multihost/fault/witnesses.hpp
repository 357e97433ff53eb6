// How ranks on other hosts come by evidence of a rank's end, and of how far it had got.
//
// Each rank holds a connection to a few ranks of other hosts, its witnesses, from the moment that
// the group forms. On it, the rank announces each new Commitment before it acts on it. TCP keeps
// the order, so a witness that sees the connection end in good order knows the rank's last
// commitment.
//
// Nothing else is written there until the rank leaves. If a process dies with data unread, Linux
// resets the connection, and a reset proves nothing: a firewall can send one too.
#pragma once

#include <map>
#include <optional>

#include "multihost/host_map.hpp"
#include "multihost/transport/control_message.hpp"
#include "multihost/transport/transport.hpp"

namespace unisono::internal {

// Guarded by the transport's lock.
class Witnesses {
 public:
  // Starts to connect. The relation is mutual.
  Witnesses(const HostMap& map, int rank, Transport& transport);

  // Sends a message to each witness for which `is_for` holds.
  void tell(ControlHeader head, ConstBytes body, FunctionRef<bool(int rank)> is_for);
  // The kernel has the message by the time that this returns.
  void announce(Commitment commitment);

  void on_commitment(int rank, Commitment commitment) { commitments_[rank] = commitment; }
  // What `rank` announced last, if anything.
  std::optional<Commitment> commitment_of(int rank) const;
  // The witnesses that have yet to announce anything, ascending.
  std::vector<int> unheard() const;

 private:
  Transport& transport_;
  std::map<int, std::optional<Commitment>> commitments_;
};

}  // namespace unisono::internal
