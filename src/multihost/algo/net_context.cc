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
      accounts_(leads() ? map.hosts() : 0) {}

// Returns once `ready()`, or the group has failed.
void NetContext::wait(Doorbell& bell, FunctionRef<bool()> ready,
                      FunctionRef<std::vector<int>()> awaited) {
  constexpr Millis kAskAfter{20};
  std::optional<Deadline> ask_from;
  const auto check_peers = [&] {
    // A rank may do its part and then go, so we look for that part after seeing it gone.
    std::vector<int> gone = awaited();
    std::erase_if(gone, [&](int other) { return !member_.is_gone(other); });
    const std::vector<int> ranks = awaited();
    std::erase_if(gone, [&](int other) { return !std::ranges::binary_search(ranks, other); });
    if (!gone.empty()) {
      // Some may have left because others died.
      const std::vector<int> dead = member_.ranks_that_are(Presence::dead);
      throw member_.loss(team_.call_name(), dead.empty() ? gone : dead);
    }
    if (!ask_from) ask_from.emplace(kAskAfter);
    if (!ask_from->expired()) return;
    detector_.judge(member_.state().last_call);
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

NetContext::Account& NetContext::account_with(int host) {
  Account& account = accounts_[host];
  if (!account.owes && !account.is_owed) open_accounts_.push_back(host);
  return account;
}

void NetContext::send(int host, ConstBytes data) {
  account_with(host).owes = true;
  engine_.with_transport([&](Transport& transport) { transport.send(map_.leader_of(host), data); });
}

void NetContext::receive(int host, Bytes data) {
  account_with(host).is_owed = true;
  engine_.with_transport(
      [&](Transport& transport) { transport.receive(map_.leader_of(host), data); });
}

void NetContext::complete() {
  const auto is_idle = [&] {
    return engine_.with_transport([](Transport& transport) { return transport.is_idle(); });
  };
  wait(member_.state().mail_bell, is_idle, [&] {
    return engine_.with_transport([](Transport& transport) { return transport.awaited(); });
  });
  if (!is_idle()) throw member_.failure();
}

void NetContext::confirm_delivery() {
  if (open_accounts_.empty()) return;
  engine_.with_transport([&](Transport& transport) {
    for (const int host : open_accounts_) {
      Account& account = accounts_[host];
      if (std::exchange(account.is_owed, false))
        transport.tell(map_.leader_of(host), as_wire(ControlHeader{ControlKind::delivered}));
      if (std::exchange(account.owes, false)) ++account.deliveries;
    }
  });
  // A host that has gone needs nothing more, and its note may have gone with it.
  const auto all_confirmed = [&] {
    return engine_.with_transport([&](Transport& /*transport*/) {
      std::erase_if(open_accounts_, [&](int host) {
        const int leader = map_.leader_of(host);
        return engine_.deliveries_to(leader) >= accounts_[host].deliveries ||
               staging_.known_state(leader).gone_at != 0;
      });

      return open_accounts_.empty();
    });
  };
  wait(member_.state().mail_bell, all_confirmed, [&] {
    all_confirmed();
    std::vector<int> leaders;
    leaders.reserve(open_accounts_.size());
    for (const int host : open_accounts_) leaders.push_back(map_.leader_of(host));
    std::ranges::sort(leaders);
    return leaders;
  });
  // A faster host may have finished this call and then failed the group. Our result stands.
  if (!all_confirmed() && member_.failure().code() == Code::timeout) throw member_.failure();
}

}  // namespace unisono::internal
