// The waits, transfers and delivery acknowledgements of collectives across hosts.
#include "multihost/algo/net_context.hpp"

#include <set>

namespace unisono::internal {

NetContext::NetContext(Team& team, const HostMap& map, const NetStaging& staging,
                       ProgressEngine& engine, FailureDetector& detector)
    : team_(team),
      member_(team.member()),
      map_(map),
      staging_(staging),
      engine_(engine),
      detector_(detector),
      host_(map.host_of(rank())) {}

// Returns once `ready()` holds or the group has failed. `awaited()` lists the ranks that the wait
// still depends on, in ascending order.
void NetContext::wait(Doorbell& bell, FunctionRef<bool()> ready,
                      FunctionRef<std::vector<int>()> awaited) {
  constexpr Millis kAskAfter{20};
  std::optional<Deadline> ask_from;
  const auto check_peers = [&] {
    // A rank may do its part and then exit. So a rank counts as lost only if it is still awaited
    // after it was seen to be gone, and all that it sent has come.
    std::vector<int> gone = awaited();
    std::erase_if(gone, [&](int other) {
      return !member_.is_gone(other) || engine_.with_transport([&](Transport& transport) {
        return transport.may_yet_receive({other, Traffic::collectives});
      });
    });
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
    // That takes a while, in which an outage may end.
    const int64_t asked_at = ticks();
    const std::vector<int> stragglers = detector_.find_stragglers();
    if (detector_.last_motion().of_collectives > asked_at) return Absence();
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

void NetContext::send(int rank, ConstBytes data) {
  engine_.with_transport([&](Transport& transport) {
    pending_.push_back(
        {rank, &RouteProgress::sent, transport.send({rank, Traffic::collectives}, data)});
  });
}

void NetContext::receive(int rank, Bytes data) {
  engine_.with_transport([&](Transport& transport) {
    pending_.push_back(
        {rank, &RouteProgress::received, transport.receive({rank, Traffic::collectives}, data)});
  });
}

// Returns how far the route of the oldest unfinished transfer has got.
Mark NetContext::pop_completed(Transport& transport, uint64_t count) {
  for (; completed_ < count; pending_.pop_front(), ++completed_) {
    const auto [peer, direction, mark] = pending_.front();
    const RouteProgress progress = transport.progress_on({peer, Traffic::collectives});
    if (progress.*direction < mark) return progress.*direction;
    if (direction == &RouteProgress::sent && progress.delivered < mark) unconfirmed_[peer] = mark;
  }
  return 0;
}

std::vector<int> NetContext::awaited_peers() {
  std::set<int> peers;
  engine_.with_transport([&](Transport& transport) {
    for (const auto [peer, direction, mark] : pending_) {
      if (transport.progress_on({peer, Traffic::collectives}).*direction < mark) peers.insert(peer);
    }
  });
  return {peers.begin(), peers.end()};
}

// The time-out starts again whenever data has moved, so that it does not limit a transfer's length.
void NetContext::complete(uint64_t count) {
  count = std::min(count, started());
  const auto look = [&] {
    const Mark position = engine_.with_transport(
        [&](Transport& transport) { return pop_completed(transport, count); });
    return std::pair(completed_, position);
  };
  for (auto seen = look(); completed_ < count;) {
    const auto before = seen;
    wait(
        member_.state().p2p_bell, [&] { return (seen = look()) != before; },
        [&] { return awaited_peers(); });
    if (seen == before) seen = look();
    if (seen == before) throw member_.failure();
  }
}

void NetContext::withdraw() {
  engine_.with_transport([](Transport& transport) { transport.withdraw(Traffic::collectives); });
}

void NetContext::confirm_delivery() {
  if (unconfirmed_.empty()) return;
  // A rank that is gone needs no more data, and its acknowledgement may have been lost with it.
  const auto all_confirmed = [&] {
    return engine_.with_transport([&](Transport& transport) {
      std::erase_if(unconfirmed_, [&](const auto& sent) {
        return transport.progress_on({sent.first, Traffic::collectives}).delivered >= sent.second ||
               staging_.known_state(sent.first).gone_at != 0;
      });
      return unconfirmed_.empty();
    });
  };
  wait(member_.state().p2p_bell, all_confirmed, [&] {
    all_confirmed();
    std::vector<int> peers;
    peers.reserve(unconfirmed_.size());
    for (const auto& [peer, mark] : unconfirmed_) peers.push_back(peer);
    return peers;
  });
  // A faster host may have finished this call and then failed the group. This rank's result is
  // still valid, so only a time-out is thrown.
  if (!all_confirmed() && member_.failure().code() == Code::timeout) throw member_.failure();
}

}  // namespace unisono::internal
