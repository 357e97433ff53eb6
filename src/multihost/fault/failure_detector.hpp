// How news of ranks and of failures travels between hosts.
//
// A host's monitor is its first rank that has not gone. It watches the next host's monitor, and
// passes each death and the first failure on to the hosts at distances of a power of two. All else
// is found out by asking, and only by a rank that has waited for a while. Whatever any rank hears
// goes into its host's dossiers.
//
// Hosts may fail at once for different reasons. The first host that has not gone is the arbiter,
// and all that reach it report its reason.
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
  // `tripwires` are every rank's addresses.
  FailureDetector(Member& member, const HostMap& map, const NetStaging& staging,
                  ProgressEngine& engine, std::vector<std::string> tripwires);
  FailureDetector(const FailureDetector&) = delete;
  FailureDetector& operator=(const FailureDetector&) = delete;
  // Says goodbye to the ranks that know us.
  ~FailureDetector();

  PeerState peer_state(int rank) const override;
  void refresh(int rank) override;
  std::vector<int> find_stragglers() override;
  Channel& channel_to(int rank) override { return engine_.channel_to(rank); }
  Error agreed_failure() override;
  void progress() override { engine_.progress(); }
  void add_sleepers(int count) override { engine_.add_sleepers(count); }

  // As refresh, from inside our current collective, which is then judged on that host too.
  void refresh_in_call(int rank);
  // Fails the group if `call`, a RankState::last_call, can never end: no rank can finish it while
  // one of this host has not begun it, so a rank that has gone by then never will.
  void judge(uint64_t call);

  // If the group has failed, waits a moment for other hosts to hear so. The process may be about to
  // end.
  void spread_failure() noexcept;

 private:
  // Our tries to tell one host of the failure.
  struct Telling {
    size_t next_seat = 0;
    int64_t told_at = 0;
    bool heard = false;
  };

  void hear(int from, ConstBytes note) override;
  void lose(int rank) override { note_gone(rank, Presence::dead); }
  void run_periodic_work(Transport& transport) override;

  void tell(int rank, ControlHeader head, ConstBytes body = {});
  void ask(int rank, uint64_t call);
  void answer(int rank, uint64_t call);
  void take_answer(int host, ConstBytes states);
  void note_gone(int rank, Presence fate) const;
  Presence fate_of(int rank) const;
  bool is_stalled(int rank) const;
  std::optional<int> monitor_of(int host) const;
  std::set<int> neighbours() const;
  void keep_watch();
  void pass_on_deaths();
  bool pass_on_failure();
  int arbiter() const;
  void adopt(const Error& error) const;
  void tell_of_failure(int rank, ControlKind kind = ControlKind::failure);
  void hear_of_failure(int from, const Error& error);

  Member& member_;
  const HostMap& map_;
  const NetStaging& staging_;
  ProgressEngine& engine_;
  int host_;
  std::vector<std::string> tripwires_;

  // The rest is guarded by the transport's lock.

  std::set<int> mourned_;
  std::map<int, Telling> tellings_;
  std::optional<LivenessProbe> probe_;
  int watched_ = -1;
  int64_t watch_from_ = 0;
  Presence last_fate_ = Presence::left;
};

}  // namespace unisono::internal
