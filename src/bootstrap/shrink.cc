// Communicator::shrink. The ranks agree on who survives, in shared memory on one host and by Paxos
// across several. Then each host's survivors join a new segment, which lies further on in the old
// one's file, so that no rank needs anything from another that may be dying.
#include "bootstrap/host_backend.hpp"
#include "core/naming.hpp"
#include "core/scope_exit.hpp"
#include "multihost/fault/election.hpp"
#include "shm/survivors.hpp"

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
  Endpoint endpoint = network_->start_shrink(gone, options, acceptors_);
  Acceptor& acceptor = *acceptors_.back();
  const ScopeExit afterwards([&] { acceptor.withdraw(); });

  std::vector<int> survivors;
  std::vector<std::string> contacts;
  for (auto& [old, contact] : elect_survivors(member_, acceptor, network_->acceptors(), options)) {
    survivors.push_back(old);
    contacts.push_back(std::move(contact));
  }
  claim_host_for(member_, survivors);
  std::unique_ptr<HostBackend> next = join_survivors(survivors, options);
  if (HostMap map = network_->map_of(survivors); map.hosts() > 1) {
    endpoint.transport->set_rank(next->rank());
    next->connect_hosts(std::move(map), std::move(endpoint), contacts);
  }
  return {std::move(next), std::move(survivors)};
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
    backend->acceptors_ = acceptors_;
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
