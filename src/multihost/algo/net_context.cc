// The waits, transfers and delivery acknowledgements of collectives across hosts.
#include "multihost/algo/net_context.hpp"

#include "net/wire.hpp"

namespace unisono::internal {

NetContext::NetContext(Team& team, const HostMap& map, const NetStaging& staging,
                       ProgressEngine& engine, FailureDetector& detector)
    : team_(team),
      member_(team.member()),
      map_(map),
      staging_(staging),
      engine_(engine),
      detector_(detector),
      host_(map.host_of(rank())),
      acks_(leads() ? map.hosts() : 0) {}

// Returns once `ready()` holds or the group has failed. `awaited()` lists the ranks that the wait
// still depends on, in ascending order.
void NetContext::wait(Doorbell& bell, FunctionRef<bool()> ready,
                      FunctionRef<std::vector<int>()> awaited) {
  constexpr Millis kAskAfter{20};
  std::optional<Deadline> ask_from;
  const auto check_peers = [&] {
    // A rank may do its part and then exit. So a rank counts as lost only if it is still awaited
    // after it was seen to be gone.
    std::vector<int> gone = awaited();
    std::erase_if(gone, [&](int other) { return !member_.is_gone(other); });
    const std::vector<int> ranks = awaited();
    std::erase_if(gone, [&](int other) { return !std::ranges::binary_search(ranks, other); });
    if (!gone.empty()) {
      // Blame the dead ranks if there are any, since the others may have left because of them.
      const std::vector<int> dead = member_.ranks_that_are(Presence::dead);
      throw member_.loss(team_.call_name(), dead.empty() ? gone : dead);
    }
    if (!ask_from) ask_from.emplace(kAskAfter);
    if (!ask_from->expired()) return;
    detector_.fail_if_call_cannot_end(member_.state().last_call);
    for (const int other : ranks) detector_.refresh_in_call(other);
  };
  member_.wait(bell, timeout_, ready, check_peers, [&] {
    const std::vector<int> stragglers = detector_.find_stragglers();
    return member_.absence(team_.call_name(),
                           stragglers.empty() || ready() ? awaited() : stragglers);
  });
}

void NetContext::meet(const Round& round) {
  if (local_size() == 1) return;
  Doorbell& bell = member_.segment().header().bell;
  const auto wait_for_all = [&](const auto& all_arrived) {
    wait(bell, all_arrived, [&] { return team_.absent_from(round); });
  };
  if (!round.meet(local_rank(), local_size(), bell, wait_for_all)) throw member_.failure();
}

NetContext::AckState& NetContext::begin_transfer_with(int host) {
  AckState& acks = acks_[host];
  if (!acks.expects_ack && !acks.must_send_ack) unconfirmed_hosts_.push_back(host);
  return acks;
}

void NetContext::send(int host, ConstBytes data) {
  begin_transfer_with(host).expects_ack = true;
  engine_.with_transport([&](Transport& transport) { transport.send(map_.leader_of(host), data); });
}

void NetContext::receive(int host, Bytes data) {
  begin_transfer_with(host).must_send_ack = true;
  engine_.with_transport(
      [&](Transport& transport) { transport.receive(map_.leader_of(host), data); });
}

void NetContext::complete() {
  const auto is_idle = [&] {
    return engine_.with_transport([](Transport& transport) { return transport.is_idle(); });
  };
  wait(member_.state().p2p_bell, is_idle, [&] {
    return engine_.with_transport([](Transport& transport) { return transport.awaited(); });
  });
  if (!is_idle()) throw member_.failure();
}

void NetContext::confirm_delivery() {
  if (unconfirmed_hosts_.empty()) return;
  engine_.with_transport([&](Transport& transport) {
    for (const int host : unconfirmed_hosts_) {
      AckState& acks = acks_[host];
      if (std::exchange(acks.must_send_ack, false))
        transport.send_control(map_.leader_of(host),
                               as_wire(ControlHeader{ControlKind::delivered}));
      if (std::exchange(acks.expects_ack, false)) ++acks.acks_expected;
    }
  });
  // A host that is gone needs no more data, and its acknowledgement may have been lost with it.
  const auto all_confirmed = [&] {
    return engine_.with_transport([&](Transport& /*transport*/) {
      std::erase_if(unconfirmed_hosts_, [&](int host) {
        const int leader = map_.leader_of(host);
        return engine_.acks_from(leader) >= acks_[host].acks_expected ||
               staging_.known_state(leader).gone_at != 0;
      });

      return unconfirmed_hosts_.empty();
    });
  };
  wait(member_.state().p2p_bell, all_confirmed, [&] {
    all_confirmed();
    std::vector<int> leaders;
    leaders.reserve(unconfirmed_hosts_.size());
    for (const int host : unconfirmed_hosts_) leaders.push_back(map_.leader_of(host));
    std::ranges::sort(leaders);
    return leaders;
  });
  // A faster host may have finished this call and then failed the group. This rank's result is
  // still valid, so only a time-out is thrown.
  if (!all_confirmed() && member_.failure().code() == Code::timeout) throw member_.failure();
}

}  // namespace unisono::internal
