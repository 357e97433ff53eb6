// Communicator::shrink. The ranks agree on who survives, in shared memory on one host and by Paxos
// across several. Then each host's survivors join a new segment, which lies further on in the old
// one's file, so that no rank needs anything from another that may be dying.
#include "core/naming.hpp"
#include "core/scope_exit.hpp"
#include "elastic/election.hpp"
#include "elastic/survivors.hpp"
#include "host/host_backend.hpp"

namespace unisono::internal {
namespace {

// A survivor that has gone or given up since it was chosen will never join the new segment. Returns
// the Presence to record there for such a rank.
std::optional<Presence> presence_if_lost(const RankState& old) {
  if (const Presence presence = old.presence; presence > Presence::joined) return presence;
  return old.shrinking == Shrinking::withdrawn ? std::optional(Presence::left) : std::nullopt;
}

}  // namespace

ShrinkResult HostBackend::shrink(const std::vector<int>& gone, Options& options) {
  const GoneList own{rank(), gone};
  if (!network_) publish_gone(member_, own);
  const ShrinkScope in_shrink(member_);
  if (!network_) {
    std::vector<int> survivors = agree_on_survivors(member_, own, options);
    return {join_survivors(survivors, options), std::move(survivors)};
  }

  // The ranks that went on without us may all have ended since, and could not tell us.
  if (member_.segment().header().successor_at != 0) throw left_out_error(rank());
  auto [endpoint, survivors, contacts] =
      elect_survivors(member_, *network_, acceptor_, own, options);
  const ScopeExit afterwards([&] {
    if (member_.state().commitment != Commitment::moved_on)
      caught([&] { announce(Commitment::withdrawn); });
  });
  claim_host_for(member_, survivors);
  std::unique_ptr<HostBackend> next = join_survivors(survivors, options);
  if (HostMap map = network_->map_of(survivors); map.hosts() > 1) {
    endpoint.transport->set_rank(next->rank());
    next->connect_hosts(std::move(map), std::move(endpoint), std::move(contacts));
    await_surviving_witnesses(*next, survivors);
  }
  announce(Commitment::moved_on);
  return {std::move(next), std::move(survivors)};
}

// A survivor that ends before it has moved on has no witnesses in the new group. Those that it has
// in the old one show that it never got there, and so never voted there.
void HostBackend::await_surviving_witnesses(HostBackend& next, std::span<const int> survivors) {
  const Ledger& old = network_->detector().ledger();
  SupervisedWait wait(next.rank(), next.member_.options().timeout, next.member_.options());
  const std::optional<Error> error = caught([&] {
    next.network_->await_witnesses([&](const std::vector<int>& missing) {
      for (const int rank : missing) {
        if (old.last_commitment_of(survivors[rank]).value_or(Commitment::moved_on) !=
            Commitment::moved_on)
          next.network_->detector().ledger().record(rank, Presence::dead, Commitment::member);
      }
      wait.check([&] { return Absence{"shrink", missing}; });
    });
  });
  if (error) next.fail(*error);
}

// Never fails because of another rank. A rank that has gone since the agreement stays a member, and
// the new group's first call finds it lost.
std::unique_ptr<HostBackend> HostBackend::join_survivors(std::span<const int> survivors,
                                                         Options& options) {
  name_after(member_.options(), survivors, "", options);
  const GroupPosition position = position_among(survivors);
  const auto local_size = static_cast<int>(position.host_ranks.size());
  std::unique_ptr<HostBackend> backend;
  const auto cause = caught([&] {
    backend =
        std::make_unique<HostBackend>(member_.segment().successor(local_size), position, options);
  });
  if (cause) throw blame("shrink", rank(), *cause);

  Member& next = backend->member_;
  const auto absent = [&] { return next.ranks_that_are(Presence::absent); };
  const auto mark_the_lost = [&] {
    member_.check_lifelines();
    for (int local = 0; local < local_size; ++local) {
      const int old = member_.local_rank_of(survivors[next.rank_of(local)]).value();
      Presence expected = Presence::absent;
      if (const auto presence = presence_if_lost(member_.segment().state_of(old)))
        next.segment().state_of(local).presence.compare_exchange_strong(expected, *presence);
    }
  };
  Doorbell& bell = next.segment().header().bell;
  bell.ring();
  next.wait(
      bell, options.timeout, [&] { return absent().empty(); }, mark_the_lost,
      [&] { return Absence{"shrink", absent()}; });
  backend->start();
  return backend;
}

}  // namespace unisono::internal
