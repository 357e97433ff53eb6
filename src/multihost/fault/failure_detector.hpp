// Detects that ranks on other hosts have died or stalled, and spreads the group's failure to all
// hosts.
//
// A host's monitor is its lowest rank that has neither left nor died. The monitor holds a liveness
// probe on the next host's monitor. It forwards each death, and the group's first failure, to the
// hosts whose distance is a power of two. All other state is fetched by status requests, which a
// rank sends only after it has waited for a while. Whatever a rank learns goes into the KnownState
// table that its host shares.
//
// Several hosts may fail at once, for different reasons. The lowest host that still has a rank is
// the arbiter, and every host that can reach the arbiter reports the arbiter's error.
#pragma once

#include <map>
#include <set>

#include "multihost/fault/liveness.hpp"
#include "multihost/net_staging.hpp"
#include "multihost/transport/progress_engine.hpp"

namespace unisono::internal {

// Thread-safe.
class FailureDetector final : public RemoteRanks, private ProgressEngine::Handler {
 public:
  // `liveness_addresses` holds the address of each rank's LivenessListener.
  FailureDetector(Member& member, const HostMap& map, const NetStaging& staging,
                  ProgressEngine& engine, std::vector<std::string> liveness_addresses);
  FailureDetector(const FailureDetector&) = delete;
  FailureDetector& operator=(const FailureDetector&) = delete;
  // Tells the peers that this rank has exchanged messages with that it is leaving, so that they do
  // not take the closed connection for a death.
  ~FailureDetector();

  PeerState peer_state(int rank) const override;
  void refresh(int rank) override;
  std::vector<int> find_stragglers() override;
  Channel& channel_to(int rank) override { return engine_.channel_to(rank); }
  Error agreed_failure() override;
  void progress() override { engine_.progress(); }
  void add_sleepers(int count) override { engine_.add_sleepers(count); }

  // Like refresh(), for a caller that waits in a collective. The request names the collective, so
  // that `rank`'s host runs fail_if_call_cannot_end() on it too.
  void refresh_in_call(int rank);
  // Fails the group if the collective `call`, encoded as in RankState::last_call, can never
  // complete. No rank can finish a collective while a rank of this host has yet to begin it. So a
  // rank that is gone by then has not finished it, and never will.
  void fail_if_call_cannot_end(uint64_t call);

  // If the group has failed, waits briefly until other hosts have acknowledged the failure, because
  // this process may be about to exit.
  void spread_failure() noexcept;

 private:
  // The progress of reporting the group's failure to one other host.
  struct FailureNotice {
    size_t next_local_rank = 0;
    int64_t sent_at = 0;
    bool is_informed = false;
  };

  void on_message(Route route, ConstBytes message) override;
  void on_peer_lost(int rank) override { mark_gone(rank, Presence::dead); }
  void run_periodic_work() override;

  void send_control(int rank, ControlHeader head, ConstBytes body = {});
  void request_status(int rank, uint64_t call);
  void send_status(int rank, uint64_t call);
  void on_status_reply(int host, ConstBytes states);
  void mark_gone(int rank, Presence presence) const;
  Presence presence_of(int rank) const;
  bool is_stalled(int rank) const;
  std::optional<int> monitor_of(int host) const;
  std::set<int> neighbours() const;
  void monitor_next_host();
  void forward_deaths();
  bool forward_failure();
  int arbiter() const;
  void adopt(const Error& error) const;
  void send_failure(int rank, ControlKind kind = ControlKind::failure);
  void on_failure_message(int from, const Error& error);

  Member& member_;
  const HostMap& map_;
  const NetStaging& staging_;
  ProgressEngine& engine_;
  int host_;
  std::vector<std::string> liveness_addresses_;

  // The members below are guarded by the transport's lock.

  std::set<int> forwarded_deaths_;
  std::map<int, FailureNotice> notices_;
  std::optional<LivenessProbe> probe_;
  int monitored_rank_ = -1;
  int64_t next_probe_at_ = 0;
  // How the last monitored rank went. A rank that refuses the next probe is taken to have gone the
  // same way.
  Presence last_departure_ = Presence::left;
};

}  // namespace unisono::internal
