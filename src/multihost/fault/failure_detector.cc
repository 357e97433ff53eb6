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

FailureDetector::FailureDetector(Member& member, const HostMap& map, const NetStaging& staging,
                                 ProgressEngine& engine, std::vector<std::string> tripwires)
    : member_(member),
      map_(map),
      staging_(staging),
      engine_(engine),
      host_(map.host_of(member.rank())),
      tripwires_(std::move(tripwires)) {
  staging_.known_state(member.rank()).heard_at = ticks();
  if (member.local_rank() == 0) keep_watch();
  member_.set_remote(this);
  engine_.start(*this);
}

FailureDetector::~FailureDetector() {
  spread_failure();
  engine_.stop();
  caught([&] {
    for (const int rank : engine_.locked_transport().known_peers()) {
      if (member_.failed()) tell_of_failure(rank);
      tell(rank, {ControlKind::goodbye});
    }
    const Deadline deadline(kTimeToSpread);
    for (Backoff backoff; !engine_.locked_transport().has_sent_notes() && !deadline.expired();
         backoff.pause())
      progress();
  });
  member_.set_remote(nullptr);
}

// ---- What is known.

Presence FailureDetector::fate_of(int rank) const {
  return map_.host_of(rank) == host_
             ? member_.peer_state(rank).presence
             : std::max(staging_.known_state(rank).fate.load(), Presence::joined);
}

bool FailureDetector::is_stalled(int rank) const {
  const KnownState& known_state = staging_.known_state(rank);
  return map_.host_of(rank) == host_ ? ticks() - known_state.heard_at > kStalledAfter
                                     : known_state.stalled.load();
}

PeerState FailureDetector::peer_state(int rank) const {
  const KnownState& known_state = staging_.known_state(rank);
  PeerState seen{.blocked = known_state.blocked};
  if (const Presence fate = known_state.fate;
      fate > Presence::joined && ticks() - known_state.gone_at >= kLossCountsAfter)
    seen.presence = fate;
  if (known_state.heard_at != 0) seen.last_call = known_state.last_call;
  return seen;
}

// A rank that has left also drops its connections, so word of the first outweighs the second.
void FailureDetector::note_gone(int rank, Presence fate) const {
  KnownState& known_state = staging_.known_state(rank);
  int64_t never = 0;
  known_state.gone_at.compare_exchange_strong(never, ticks());
  Presence unknown = Presence::absent;
  if (!known_state.fate.compare_exchange_strong(unknown, fate) && fate == Presence::left)
    known_state.fate = fate;
}

std::optional<int> FailureDetector::monitor_of(int host) const {
  for (const int rank : map_.ranks_on(host)) {
    if (fate_of(rank) == Presence::joined) return rank;
  }
  return std::nullopt;
}

// ---- Asking and answering.

void FailureDetector::tell(int rank, ControlHeader head, ConstBytes body) {
  if (fate_of(rank) == Presence::joined) engine_.locked_transport().tell(rank, as_wire(head), body);
}

void FailureDetector::ask(int rank, uint64_t call) {
  std::atomic<int64_t>& asked_at = staging_.known_state(rank).asked_at;
  if (map_.host_of(rank) == host_ || ticks() - asked_at < kAskEvery) return;
  asked_at = ticks();
  engine_.with_transport([&](Transport& /*transport*/) {
    tell(rank, {.kind = ControlKind::question, .value = call});
  });
}

void FailureDetector::refresh_in_call(int rank) { ask(rank, member_.state().last_call); }

void FailureDetector::refresh(int rank) {
  if (rank != any_source) return ask(rank, 0);
  for (int host = 0; host < map_.hosts(); ++host) {
    if (const std::optional<int> monitor = monitor_of(host)) ask(*monitor, 0);
  }
}

void FailureDetector::judge(uint64_t call) {
  std::vector<int> gone;
  for (int rank = 0; rank < map_.ranks(); ++rank) {
    if (member_.is_gone(rank)) gone.push_back(rank);
  }
  const auto has_not_begun = [&](int rank) {
    return number_of_call(member_.peer_state(rank).last_call.value_or(0)) < number_of_call(call);
  };
  if (!gone.empty() && std::ranges::any_of(map_.ranks_on(host_), has_not_begun))
    member_.fail(member_.loss(name_last_call(call), gone));
}

void FailureDetector::answer(int rank, uint64_t call) {
  member_.check_lifelines();
  if (call != 0) judge(call);
  std::vector<RankSnapshot> states;
  for (const int own : map_.ranks_on(host_)) {
    const PeerState seen = member_.peer_state(own);
    states.push_back({seen.last_call.value_or(0), seen.presence, seen.blocked,
                      staging_.known_state(own).in_call, is_stalled(own)});
  }
  if (member_.failed()) tell_of_failure(rank);
  tell(rank, {ControlKind::answer}, std::as_bytes(std::span(states)));
}

void FailureDetector::take_answer(int host, ConstBytes states) {
  for (const int rank : map_.ranks_on(host)) {
    const auto state = take<RankSnapshot>(states);
    KnownState& known_state = staging_.known_state(rank);
    known_state.last_call = state.last_call;
    known_state.blocked = state.blocked;
    known_state.in_call = state.in_call;
    known_state.stalled = state.stalled;
    known_state.heard_at = ticks();
    if (state.presence > Presence::joined) note_gone(rank, state.presence);
  }
}

void FailureDetector::hear(int from, ConstBytes note) {
  const auto head = take<ControlHeader>(note);
  if (head.kind == ControlKind::question) answer(from, head.value);
  if (head.kind == ControlKind::answer) take_answer(map_.host_of(from), note);
  if (head.kind == ControlKind::death && std::cmp_less(head.value, map_.ranks()))
    note_gone(static_cast<int>(head.value), Presence::dead);
  if (head.kind == ControlKind::goodbye) note_gone(from, Presence::left);
  if (head.kind == ControlKind::failure || head.kind == ControlKind::heard)
    hear_of_failure(from, take<PackedError>(note).unpack());
  if (head.kind == ControlKind::failure) tell_of_failure(from, ControlKind::heard);
}

// A monitor that does not answer may be frozen, so then the rest of its host is asked.
std::vector<int> FailureDetector::find_stragglers() {
  constexpr Millis kTimeForSpeakers{300};
  const int64_t start = ticks();
  const auto is_silent = [&](int host) {
    return host != host_ && staging_.known_state(map_.leader_of(host)).heard_at < start &&
           monitor_of(host);
  };
  const Deadline deadline(Millis(1200));
  for (Backoff backoff; !deadline.expired() && !member_.failed(); backoff.pause()) {
    bool all_heard = true;
    for (int host = 0; host < map_.hosts(); ++host) {
      if (!is_silent(host)) continue;
      all_heard = false;
      for (const int rank : map_.ranks_on(host)) {
        if (deadline.elapsed() > kTimeForSpeakers || rank == monitor_of(host))
          refresh_in_call(rank);
      }
    }
    if (all_heard) break;
    progress();
  }

  std::vector<int> absent;
  std::vector<int> stalled;
  for (int rank = 0; rank < map_.ranks(); ++rank) {
    const bool is_behind = number_of_call(member_.peer_state(rank).last_call.value_or(0)) <
                           number_of_call(member_.state().last_call);
    // One that is stuck in an earlier call is held up like us.
    if ((is_behind && !staging_.known_state(rank).in_call) || is_silent(map_.host_of(rank)))
      absent.push_back(rank);
    if (is_stalled(rank)) stalled.push_back(rank);
  }
  return absent.empty() ? stalled : absent;
}

// ---- Passing news on.

std::set<int> FailureDetector::neighbours() const {
  std::set<int> hosts;
  for (int distance = 1; distance < map_.hosts(); distance *= 2) {
    hosts.insert(
        {(host_ + distance) % map_.hosts(), (host_ + map_.hosts() - distance) % map_.hosts()});
  }
  return hosts;
}

void FailureDetector::run_periodic_work(Transport& /*transport*/) {
  staging_.known_state(member_.rank()).heard_at = ticks();
  member_.check_lifelines_in_turn();
  if (monitor_of(host_) != member_.rank()) return;
  if (member_.failed()) return void(pass_on_failure());
  keep_watch();
  pass_on_deaths();
}

void FailureDetector::keep_watch() {
  if (probe_) {
    const Presence news = probe_->news();
    if (news == Presence::joined) return;
    if (news != Presence::absent) note_gone(watched_, last_fate_ = news);
    probe_.reset();
    watch_from_ = ticks() + (news == Presence::dead ? 0 : kPauseInWatch);
  }
  for (int distance = 1; distance < map_.hosts() && !probe_ && ticks() >= watch_from_; ++distance) {
    const std::optional<int> monitor = monitor_of((host_ + distance) % map_.hosts());
    if (monitor) probe_.emplace(tripwires_[watched_ = *monitor], last_fate_);
  }
}

void FailureDetector::pass_on_deaths() {
  for (const int rank : member_.ranks_that_are(Presence::dead)) {
    if (mourned_.contains(rank)) continue;
    mourned_.insert(rank);
    for (const int host : neighbours()) {
      if (const std::optional<int> monitor = monitor_of(host))
        tell(*monitor, {.kind = ControlKind::death, .value = static_cast<uint64_t>(rank)});
    }
  }
}

int FailureDetector::arbiter() const {
  int host = 0;
  while (host != host_ && !monitor_of(host)) ++host;
  return host;
}

void FailureDetector::adopt(const Error& error) const {
  AgreedFailure& agreed_failure = staging_.agreed_failure();
  auto open = AgreedFailure::State::open;
  if (!agreed_failure.state.compare_exchange_strong(open, AgreedFailure::State::being_written))
    return;
  agreed_failure.error = PackedError(error);
  agreed_failure.state = AgreedFailure::State::fixed;
}

void FailureDetector::tell_of_failure(int rank, ControlKind kind) {
  const AgreedFailure& agreed_failure = staging_.agreed_failure();
  tell(rank, {kind},
       as_wire(agreed_failure.state == AgreedFailure::State::fixed
                   ? agreed_failure.error
                   : PackedError(member_.first_failure_here())));
}

void FailureDetector::hear_of_failure(int from, const Error& error) {
  if (map_.host_of(from) <= arbiter()) adopt(error);
  member_.fail(error);
  tellings_[map_.host_of(from)].heard = true;
}

Error FailureDetector::agreed_failure() {
  spread_failure();
  adopt(member_.first_failure_here());
  const AgreedFailure& fixed = staging_.agreed_failure();
  const Deadline deadline(kTimeToSpread);
  for (Backoff backoff; fixed.state != AgreedFailure::State::fixed; backoff.pause()) {
    if (deadline.expired()) return member_.first_failure_here();
  }
  return fixed.error.unpack();
}

// Tries one rank of a host after another. Returns whether our neighbours and the arbiter know.
bool FailureDetector::pass_on_failure() {
  bool all_know = true;
  std::set<int> hosts = neighbours();
  if (const int first = arbiter(); first != host_) hosts.insert(first);
  for (const int host : hosts) {
    Telling& telling = tellings_[host];
    if (telling.heard || !monitor_of(host)) continue;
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

void FailureDetector::spread_failure() noexcept {
  if (!member_.failed() || staging_.agreed_failure().has_spread) return;
  caught([&] {
    const Deadline deadline(kTimeToSpread);
    for (Backoff backoff; !deadline.expired(); backoff.pause()) {
      progress();
      if (engine_.with_transport([&](Transport& /*transport*/) { return pass_on_failure(); }))
        break;
    }
  });
  staging_.agreed_failure().has_spread = true;
}

}  // namespace unisono::internal
