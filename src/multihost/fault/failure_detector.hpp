// Detects that ranks on other hosts have died or stalled, and spreads the group's failure to all
// hosts.
//
// A rank's end shows to the ranks of its host, and to its Witnesses. A host's monitor, which is its
// lowest rank that has neither left nor died, forwards each departure, and the group's first
// failure, to the hosts whose distance is a power of two. All other state is fetched by status
// requests, which a rank sends only after it has waited for a while. Whatever a rank learns goes
// into the KnownState table that its host shares.
//
// Several hosts may fail at once, for different reasons. The lowest host that still has a rank is
// the arbiter, and every host that can reach the arbiter reports the arbiter's error.
#pragma once

#include <map>
#include <set>

#include "multihost/fault/ledger.hpp"
#include "multihost/fault/witnesses.hpp"
#include "multihost/transport/progress_engine.hpp"

namespace unisono::internal {

// Thread-safe.
class FailureDetector final : public RemoteRanks, private ProgressEngine::Handler {
 public:
  FailureDetector(Member& member, const HostMap& map, const NetStaging& staging,
                  ProgressEngine& engine);
  FailureDetector(const FailureDetector&) = delete;
  FailureDetector& operator=(const FailureDetector&) = delete;
  // Says goodbye on each connection, and waits until the peers have all that was sent.
  ~FailureDetector();

  PeerState peer_state(int rank) const override;
  void refresh(int rank) override;
  std::vector<int> find_stragglers() override;
  LastMotion last_motion() const override;
  Channel& channel_to(int rank) override { return engine_.channel_to(rank); }
  Error agreed_failure() override;
  void progress() override { engine_.progress(); }
  void add_sleepers(int count) override { engine_.add_sleepers(count); }

  // Whoever learns of the rank's end after this has returned learns of `commitment` too.
  void announce(Commitment commitment);

  const Ledger& ledger() const { return ledger_; }
  // This rank's witnesses that have neither connected nor gone.
  std::vector<int> unheard_witnesses();
  // Tells the witnesses that are not among `survivors`. Their kernels keep the message until they
  // wake, even if this rank has ended by then.
  void tell_left_out(std::span<const int> survivors);
  // The ranks that have told this one so.
  std::set<int> left_out_by();

  // Like refresh(), for a caller that waits in a collective. The request names the collective, so
  // that `rank`'s host runs fail_if_call_cannot_end() on it too.
  void refresh_in_call(int rank);
  // Fails the group if the collective `call`, encoded as in RankState::last_call, can never
  // complete. No rank can finish a collective while a rank of this host has yet to begin it. So a
  // rank that is gone by then has not finished it, and never will.
  void fail_if_call_cannot_end(uint64_t call);

  // If the group has failed, waits briefly until other hosts have acknowledged the failure, because
  // this process may be about to exit. Call this before any error reaches the user.
  void spread_failure() noexcept;

 private:
  // The progress of reporting the group's failure to one other host.
  struct FailureNotice {
    size_t next_local_rank = 0;
    int64_t sent_at = 0;
    bool is_informed = false;
  };

  void on_message(Route route, ConstBytes message) override;
  void on_end(Route route, Ending ending) override;
  bool is_gone(int rank) const override { return ledger_.presence_of(rank) > Presence::joined; }
  void run_periodic_work() override;

  void send_control(int rank, ControlHeader head, ConstBytes body = {});
  void request_status(int rank, uint64_t call);
  void send_status(int rank, uint64_t call, int64_t asked_at);
  void on_status_reply(int host, ConstBytes reply);
  bool is_stalled(int rank) const;
  void sample_motion();
  void note_motion(const LastMotion& motion) const;
  std::set<int> neighbours() const;
  void forward_departures();
  void say_goodbye();
  bool forward_failure();
  int arbiter() const;
  void adopt(const Error& error) const;
  PackedError packed_failure() const;
  void send_failure(int rank, ControlKind kind = ControlKind::failure);
  void on_failure_message(int from, const Error& error);

  Member& member_;
  const HostMap& map_;
  const NetStaging& staging_;
  ProgressEngine& engine_;
  int host_;
  Ledger ledger_;

  // The members below are guarded by the transport's lock.

  Witnesses witnesses_;
  std::set<int> left_out_by_;
  std::map<int, Departure> forwarded_;
  Deadline next_news_of_leavers_;
  std::map<int, FailureNotice> notices_;
  Motion motion_;
  std::pair<uint64_t, uint64_t> least_backlog_;  // a call, and the bytes unsent during it
  Deadline next_sample_;
};

}  // namespace unisono::internal
