// How news of ranks and of failures travels between hosts.
//
// A host's speaker is its first rank that has not gone. It watches the next host's speaker, and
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
class Grapevine final : public Outside, private Port::Handler {
 public:
  // `tripwires` are every rank's addresses.
  Grapevine(Member& member, const HostMap& map, const Depot& depot, Port& port,
            std::vector<std::string> tripwires);
  Grapevine(const Grapevine&) = delete;
  Grapevine& operator=(const Grapevine&) = delete;
  // Says goodbye to the ranks that know us.
  ~Grapevine();

  Sighting sighting(int rank) const override;
  void ask_after(int rank) override;
  std::vector<int> call_roll() override;
  Route& route_to(int rank) override { return port_.route_to(rank); }
  Error verdict() override;
  void progress() override { port_.progress(); }
  void add_sleepers(int count) override { port_.add_sleepers(count); }

  // As ask_after, from inside our current collective, which is then judged on that host too.
  void ask_about_call(int rank);
  // Fails the group if `call`, a Seat::last_call, can never end: no rank can finish it while one of
  // this host has not begun it, so a rank that has gone by then never will.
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
  void do_chores(Link& link) override;

  void tell(int rank, NoteHead head, ConstBytes body = {});
  void ask(int rank, uint64_t call);
  void answer(int rank, uint64_t call);
  void take_answer(int host, ConstBytes states);
  void note_gone(int rank, Presence fate) const;
  Presence fate_of(int rank) const;
  bool is_stalled(int rank) const;
  std::optional<int> speaker_of(int host) const;
  std::set<int> neighbours() const;
  void keep_watch();
  void pass_on_deaths();
  bool pass_on_failure();
  int arbiter() const;
  void adopt(const Error& error) const;
  void tell_of_failure(int rank, NoteKind kind = NoteKind::failure);
  void hear_of_failure(int from, const Error& error);

  Member& member_;
  const HostMap& map_;
  const Depot& depot_;
  Port& port_;
  int host_;
  std::vector<std::string> tripwires_;

  // The rest is guarded by the link's lock.

  std::set<int> mourned_;
  std::map<int, Telling> tellings_;
  std::optional<Lookout> lookout_;
  int watched_ = -1;
  int64_t watch_from_ = 0;
  Presence last_fate_ = Presence::left;
};

}  // namespace unisono::internal
