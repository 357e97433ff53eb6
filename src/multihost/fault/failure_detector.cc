#include "multihost/fault/failure_detector.hpp"

#include "core/backoff.hpp"
#include "net/wire.hpp"

namespace unisono::internal {
namespace {

// In milliseconds.
constexpr int64_t kAskEvery = 100;
// A rank may have gone because of a failure, the news of which must come first.
constexpr int64_t kLossCountsAfter = 100;
constexpr int64_t kStalledAfter = 500;
// When a job ends, its ranks leave one after another, and need no watching meanwhile.
constexpr int64_t kPauseInWatch = 300;

constexpr Millis kTimeToSpread{400};

}  // namespace

Grapevine::Grapevine(Member& member, const HostMap& map, const Depot& depot, Port& port,
                     std::vector<std::string> tripwires)
    : member_(member),
      map_(map),
      depot_(depot),
      port_(port),
      host_(map.host_of(member.rank())),
      tripwires_(std::move(tripwires)) {
  depot_.dossier(member.rank()).heard_at = ticks();
  if (member.local_rank() == 0) keep_watch();
  member_.set_outside(this);
  port_.start(*this);
}

Grapevine::~Grapevine() {
  spread_failure();
  port_.stop();
  caught([&] {
    for (const int rank : port_.locked_link().acquaintances()) {
      if (member_.failed()) tell_of_failure(rank);
      tell(rank, {NoteKind::goodbye});
    }
    const Deadline deadline(kTimeToSpread);
    for (Backoff backoff; !port_.locked_link().has_sent_notes() && !deadline.expired();
         backoff.pause())
      progress();
  });
  member_.set_outside(nullptr);
}

// ---- What is known.

Presence Grapevine::fate_of(int rank) const {
  return map_.host_of(rank) == host_ ? member_.sighting(rank).presence
                                     : std::max(depot_.dossier(rank).fate.load(), Presence::joined);
}

bool Grapevine::is_stalled(int rank) const {
  const Dossier& dossier = depot_.dossier(rank);
  return map_.host_of(rank) == host_ ? ticks() - dossier.heard_at > kStalledAfter
                                     : dossier.stalled.load();
}

Sighting Grapevine::sighting(int rank) const {
  const Dossier& dossier = depot_.dossier(rank);
  Sighting seen{.blocked = dossier.blocked};
  if (const Presence fate = dossier.fate;
      fate > Presence::joined && ticks() - dossier.gone_at >= kLossCountsAfter)
    seen.presence = fate;
  if (dossier.heard_at != 0) seen.last_call = dossier.last_call;
  return seen;
}

// A rank that has left also drops its connections, so word of the first outweighs the second.
void Grapevine::note_gone(int rank, Presence fate) const {
  Dossier& dossier = depot_.dossier(rank);
  int64_t never = 0;
  dossier.gone_at.compare_exchange_strong(never, ticks());
  Presence unknown = Presence::absent;
  if (!dossier.fate.compare_exchange_strong(unknown, fate) && fate == Presence::left)
    dossier.fate = fate;
}

std::optional<int> Grapevine::speaker_of(int host) const {
  for (const int rank : map_.ranks_on(host)) {
    if (fate_of(rank) == Presence::joined) return rank;
  }
  return std::nullopt;
}

// ---- Asking and answering.

void Grapevine::tell(int rank, NoteHead head, ConstBytes body) {
  if (fate_of(rank) == Presence::joined) port_.locked_link().tell(rank, as_wire(head), body);
}

void Grapevine::ask(int rank, uint64_t call) {
  std::atomic<int64_t>& asked_at = depot_.dossier(rank).asked_at;
  if (map_.host_of(rank) == host_ || ticks() - asked_at < kAskEvery) return;
  asked_at = ticks();
  port_.with_link([&](Link& /*link*/) { tell(rank, {.kind = NoteKind::question, .value = call}); });
}

void Grapevine::ask_about_call(int rank) { ask(rank, member_.seat().last_call); }

void Grapevine::ask_after(int rank) {
  if (rank != any_source) return ask(rank, 0);
  for (int host = 0; host < map_.hosts(); ++host) {
    if (const std::optional<int> speaker = speaker_of(host)) ask(*speaker, 0);
  }
}

void Grapevine::judge(uint64_t call) {
  std::vector<int> gone;
  for (int rank = 0; rank < map_.ranks(); ++rank) {
    if (member_.is_gone(rank)) gone.push_back(rank);
  }
  const auto has_not_begun = [&](int rank) {
    return number_of_call(member_.sighting(rank).last_call.value_or(0)) < number_of_call(call);
  };
  if (!gone.empty() && std::ranges::any_of(map_.ranks_on(host_), has_not_begun))
    member_.fail(member_.loss(name_last_call(call), gone));
}

void Grapevine::answer(int rank, uint64_t call) {
  member_.sweep();
  if (call != 0) judge(call);
  std::vector<SeatState> states;
  for (const int own : map_.ranks_on(host_)) {
    const Sighting seen = member_.sighting(own);
    states.push_back({seen.last_call.value_or(0), seen.presence, seen.blocked,
                      depot_.dossier(own).in_call, is_stalled(own)});
  }
  if (member_.failed()) tell_of_failure(rank);
  tell(rank, {NoteKind::answer}, std::as_bytes(std::span(states)));
}

void Grapevine::take_answer(int host, ConstBytes states) {
  for (const int rank : map_.ranks_on(host)) {
    const auto state = take<SeatState>(states);
    Dossier& dossier = depot_.dossier(rank);
    dossier.last_call = state.last_call;
    dossier.blocked = state.blocked;
    dossier.in_call = state.in_call;
    dossier.stalled = state.stalled;
    dossier.heard_at = ticks();
    if (state.presence > Presence::joined) note_gone(rank, state.presence);
  }
}

void Grapevine::hear(int from, ConstBytes note) {
  const auto head = take<NoteHead>(note);
  if (head.kind == NoteKind::question) answer(from, head.value);
  if (head.kind == NoteKind::answer) take_answer(map_.host_of(from), note);
  if (head.kind == NoteKind::death && std::cmp_less(head.value, map_.ranks()))
    note_gone(static_cast<int>(head.value), Presence::dead);
  if (head.kind == NoteKind::goodbye) note_gone(from, Presence::left);
  if (head.kind == NoteKind::failure || head.kind == NoteKind::heard)
    hear_of_failure(from, take<PackedError>(note).unpack());
  if (head.kind == NoteKind::failure) tell_of_failure(from, NoteKind::heard);
}

// A speaker that does not answer may be frozen, so then the rest of its host is asked.
std::vector<int> Grapevine::call_roll() {
  constexpr Millis kTimeForSpeakers{300};
  const int64_t start = ticks();
  const auto is_silent = [&](int host) {
    return host != host_ && depot_.dossier(map_.leader_of(host)).heard_at < start &&
           speaker_of(host);
  };
  const Deadline deadline(Millis(1200));
  for (Backoff backoff; !deadline.expired() && !member_.failed(); backoff.pause()) {
    bool all_heard = true;
    for (int host = 0; host < map_.hosts(); ++host) {
      if (!is_silent(host)) continue;
      all_heard = false;
      for (const int rank : map_.ranks_on(host)) {
        if (deadline.elapsed() > kTimeForSpeakers || rank == speaker_of(host)) ask_about_call(rank);
      }
    }
    if (all_heard) break;
    progress();
  }

  std::vector<int> absent;
  std::vector<int> stalled;
  for (int rank = 0; rank < map_.ranks(); ++rank) {
    const bool is_behind = number_of_call(member_.sighting(rank).last_call.value_or(0)) <
                           number_of_call(member_.seat().last_call);
    // One that is stuck in an earlier call is held up like us.
    if ((is_behind && !depot_.dossier(rank).in_call) || is_silent(map_.host_of(rank)))
      absent.push_back(rank);
    if (is_stalled(rank)) stalled.push_back(rank);
  }
  return absent.empty() ? stalled : absent;
}

// ---- Passing news on.

std::set<int> Grapevine::neighbours() const {
  std::set<int> hosts;
  for (int distance = 1; distance < map_.hosts(); distance *= 2) {
    hosts.insert(
        {(host_ + distance) % map_.hosts(), (host_ + map_.hosts() - distance) % map_.hosts()});
  }
  return hosts;
}

void Grapevine::do_chores(Link& /*link*/) {
  depot_.dossier(member_.rank()).heard_at = ticks();
  member_.sweep_in_turn();
  if (speaker_of(host_) != member_.rank()) return;
  if (member_.failed()) return void(pass_on_failure());
  keep_watch();
  pass_on_deaths();
}

void Grapevine::keep_watch() {
  if (lookout_) {
    const Presence news = lookout_->news();
    if (news == Presence::joined) return;
    if (news != Presence::absent) note_gone(watched_, last_fate_ = news);
    lookout_.reset();
    watch_from_ = ticks() + (news == Presence::dead ? 0 : kPauseInWatch);
  }
  for (int distance = 1; distance < map_.hosts() && !lookout_ && ticks() >= watch_from_;
       ++distance) {
    const std::optional<int> speaker = speaker_of((host_ + distance) % map_.hosts());
    if (speaker) lookout_.emplace(tripwires_[watched_ = *speaker], last_fate_);
  }
}

void Grapevine::pass_on_deaths() {
  for (const int rank : member_.ranks_that_are(Presence::dead)) {
    if (mourned_.contains(rank)) continue;
    mourned_.insert(rank);
    for (const int host : neighbours()) {
      if (const std::optional<int> speaker = speaker_of(host))
        tell(*speaker, {.kind = NoteKind::death, .value = static_cast<uint64_t>(rank)});
    }
  }
}

int Grapevine::arbiter() const {
  int host = 0;
  while (host != host_ && !speaker_of(host)) ++host;
  return host;
}

void Grapevine::adopt(const Error& error) const {
  Verdict& verdict = depot_.verdict();
  auto open = Verdict::State::open;
  if (!verdict.state.compare_exchange_strong(open, Verdict::State::being_written)) return;
  verdict.error = PackedError(error);
  verdict.state = Verdict::State::fixed;
}

void Grapevine::tell_of_failure(int rank, NoteKind kind) {
  const Verdict& verdict = depot_.verdict();
  tell(rank, {kind},
       as_wire(verdict.state == Verdict::State::fixed ? verdict.error
                                                      : PackedError(member_.first_failure_here())));
}

void Grapevine::hear_of_failure(int from, const Error& error) {
  if (map_.host_of(from) <= arbiter()) adopt(error);
  member_.fail(error);
  tellings_[map_.host_of(from)].heard = true;
}

Error Grapevine::verdict() {
  spread_failure();
  adopt(member_.first_failure_here());
  const Verdict& fixed = depot_.verdict();
  const Deadline deadline(kTimeToSpread);
  for (Backoff backoff; fixed.state != Verdict::State::fixed; backoff.pause()) {
    if (deadline.expired()) return member_.first_failure_here();
  }
  return fixed.error.unpack();
}

// Tries one rank of a host after another. Returns whether our neighbours and the arbiter know.
bool Grapevine::pass_on_failure() {
  bool all_know = true;
  std::set<int> hosts = neighbours();
  if (const int first = arbiter(); first != host_) hosts.insert(first);
  for (const int host : hosts) {
    Telling& telling = tellings_[host];
    if (telling.heard || !speaker_of(host)) continue;
    all_know = false;
    const std::vector<int>& ranks = map_.ranks_on(host);
    while (telling.next_seat < ranks.size() &&
           fate_of(ranks[telling.next_seat]) != Presence::joined)
      ++telling.next_seat;
    if (telling.next_seat == ranks.size() || ticks() - telling.told_at < kAskEvery) continue;
    telling.told_at = ticks();
    tell_of_failure(ranks[telling.next_seat++]);
  }
  return all_know;
}

void Grapevine::spread_failure() noexcept {
  if (!member_.failed() || depot_.verdict().has_spread) return;
  caught([&] {
    const Deadline deadline(kTimeToSpread);
    for (Backoff backoff; !deadline.expired(); backoff.pause()) {
      progress();
      if (port_.with_link([&](Link& /*link*/) { return pass_on_failure(); })) break;
    }
  });
  depot_.verdict().has_spread = true;
}

}  // namespace unisono::internal
