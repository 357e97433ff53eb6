// The failure detector's protocol: status requests, liveness probes, and forwarding of failures.
#include "multihost/fault/failure_detector.hpp"

#include "core/backoff.hpp"
#include "net/wire.hpp"

namespace unisono::internal {
namespace {

// These four are in milliseconds.
constexpr int64_t kAskEvery = 100;
// A rank may have gone because the group failed. Its loss is reported only after this delay, so
// that the message with the real cause can arrive first.
constexpr int64_t kLossCountsAfter = 100;
constexpr int64_t kStalledAfter = 500;
// When a job ends, its ranks leave one after another. This pause before the next probe avoids
// connecting to each of them in turn.
constexpr int64_t kPauseBetweenProbes = 300;

constexpr Millis kTimeToSpread{400};

}  // namespace

FailureDetector::FailureDetector(Member& member, const HostMap& map, const NetStaging& staging,
                                 ProgressEngine& engine,
                                 std::vector<std::string> liveness_addresses)
    : member_(member),
      map_(map),
      staging_(staging),
      engine_(engine),
      host_(map.host_of(member.rank())),
      liveness_addresses_(std::move(liveness_addresses)) {
  staging_.known_state(member.rank()).heard_at = ticks();
  if (member.local_rank() == 0) monitor_next_host();
  member_.set_remote(this);
  engine_.start(*this);
}

FailureDetector::~FailureDetector() {
  spread_failure();
  engine_.stop();
  caught([&] {
    // Once a connection is closed, any message from its peer discards what has not arrived.
    const Deadline arrival(Millis(1000));
    for (Backoff backoff; !engine_.locked_transport().has_all_arrived(Traffic::transfers) &&
                          !member_.failed() && !arrival.expired();
         backoff.pause())
      progress();
    for (const int rank : engine_.locked_transport().known_peers()) {
      if (member_.failed()) send_failure(rank);
      send_control(rank, {ControlKind::leaving});
    }
    const Deadline deadline(kTimeToSpread);
    for (Backoff backoff;
         !engine_.locked_transport().has_sent_all(Traffic::control) && !deadline.expired();
         backoff.pause())
      progress();
  });
  member_.set_remote(nullptr);
}

// ---- What this host knows of each rank.

Presence FailureDetector::presence_of(int rank) const {
  return map_.host_of(rank) == host_
             ? member_.peer_state(rank).presence
             : std::max(staging_.known_state(rank).presence.load(), Presence::joined);
}

bool FailureDetector::is_stalled(int rank) const {
  const KnownState& known_state = staging_.known_state(rank);
  return map_.host_of(rank) == host_ ? ticks() - known_state.heard_at > kStalledAfter
                                     : known_state.stalled.load();
}

PeerState FailureDetector::peer_state(int rank) const {
  const KnownState& known_state = staging_.known_state(rank);
  PeerState seen{.blocked = known_state.blocked, .is_closing = known_state.is_closing};
  if (const Presence presence = known_state.presence;
      presence > Presence::joined && ticks() - known_state.gone_at >= kLossCountsAfter)
    seen.presence = presence;
  if (known_state.heard_at != 0) seen.last_call = known_state.last_call;
  return seen;
}

// A rank that leaves in good order also drops its connections, which looks like a death. So `left`
// overwrites `dead`, and never the reverse.
void FailureDetector::mark_gone(int rank, Presence presence) const {
  KnownState& known_state = staging_.known_state(rank);
  int64_t never = 0;
  known_state.gone_at.compare_exchange_strong(never, ticks());
  Presence unknown = Presence::absent;
  if (!known_state.presence.compare_exchange_strong(unknown, presence) &&
      presence == Presence::left)
    known_state.presence = presence;
}

std::optional<int> FailureDetector::monitor_of(int host) const {
  for (const int rank : map_.ranks_on(host)) {
    if (presence_of(rank) == Presence::joined) return rank;
  }
  return std::nullopt;
}

// ---- Status requests and replies.

void FailureDetector::send_control(int rank, ControlHeader head, ConstBytes body) {
  if (presence_of(rank) == Presence::joined)
    engine_.locked_transport().send_message({rank, Traffic::control}, as_wire(head), body);
}

void FailureDetector::request_status(int rank, uint64_t call) {
  std::atomic<int64_t>& asked_at = staging_.known_state(rank).asked_at;
  if (map_.host_of(rank) == host_ || ticks() - asked_at < kAskEvery) return;
  asked_at = ticks();
  engine_.with_transport([&](Transport& /*transport*/) {
    send_control(rank, {.kind = ControlKind::status_request, .value = call});
  });
}

void FailureDetector::refresh_in_call(int rank) { request_status(rank, member_.state().last_call); }

void FailureDetector::refresh(int rank) {
  if (rank != any_source) return request_status(rank, 0);
  for (int host = 0; host < map_.hosts(); ++host) {
    if (const std::optional<int> monitor = monitor_of(host)) request_status(*monitor, 0);
  }
}

void FailureDetector::fail_if_call_cannot_end(uint64_t call) {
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

void FailureDetector::send_status(int rank, uint64_t call) {
  member_.check_lifelines();
  if (call != 0) fail_if_call_cannot_end(call);
  std::vector<RankSnapshot> states;
  for (const int own : map_.ranks_on(host_)) {
    const PeerState seen = member_.peer_state(own);
    states.push_back({seen.last_call.value_or(0), seen.presence, seen.blocked,
                      staging_.known_state(own).in_call, is_stalled(own), seen.is_closing});
  }
  if (member_.failed()) send_failure(rank);
  send_control(rank, {ControlKind::status_reply}, std::as_bytes(std::span(states)));
}

void FailureDetector::on_status_reply(int host, ConstBytes states) {
  for (const int rank : map_.ranks_on(host)) {
    const auto state = take<RankSnapshot>(states);
    KnownState& known_state = staging_.known_state(rank);
    known_state.last_call = state.last_call;
    known_state.blocked = state.blocked;
    known_state.in_call = state.in_call;
    known_state.stalled = state.stalled;
    if (state.is_closing) known_state.is_closing = true;
    known_state.heard_at = ticks();
    if (state.presence > Presence::joined) mark_gone(rank, state.presence);
  }
}

void FailureDetector::on_message(Route route, ConstBytes message) {
  const int from = route.peer;
  const auto head = take<ControlHeader>(message);
  if (head.kind == ControlKind::status_request) send_status(from, head.value);
  if (head.kind == ControlKind::status_reply) on_status_reply(map_.host_of(from), message);
  if (head.kind == ControlKind::death && std::cmp_less(head.value, map_.ranks()))
    mark_gone(static_cast<int>(head.value), Presence::dead);
  if (head.kind == ControlKind::leaving) mark_gone(from, Presence::left);
  if (head.kind == ControlKind::failure || head.kind == ControlKind::failure_ack)
    on_failure_message(from, take<PackedError>(message).unpack());
  if (head.kind == ControlKind::failure) send_failure(from, ControlKind::failure_ack);
}

// Asks the monitor of each host first. A monitor that does not reply may be frozen, so after a
// while the other ranks of its host are asked too.
std::vector<int> FailureDetector::find_stragglers() {
  constexpr Millis kTimeForMonitors{300};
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
        if (deadline.elapsed() > kTimeForMonitors || rank == monitor_of(host))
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
    // A rank that is still inside an earlier collective is itself being held up, so it is not
    // blamed.
    if ((is_behind && !staging_.known_state(rank).in_call) || is_silent(map_.host_of(rank)))
      absent.push_back(rank);
    if (is_stalled(rank)) stalled.push_back(rank);
  }
  return absent.empty() ? stalled : absent;
}

// ---- Monitoring, and forwarding deaths and failures.

std::set<int> FailureDetector::neighbours() const {
  std::set<int> hosts;
  for (int distance = 1; distance < map_.hosts(); distance *= 2) {
    hosts.insert(
        {(host_ + distance) % map_.hosts(), (host_ + map_.hosts() - distance) % map_.hosts()});
  }
  return hosts;
}

void FailureDetector::run_periodic_work() {
  staging_.known_state(member_.rank()).heard_at = ticks();
  member_.check_lifelines_in_turn();
  if (monitor_of(host_) != member_.rank()) return;
  if (member_.failed()) return void(forward_failure());
  monitor_next_host();
  forward_deaths();
}

void FailureDetector::monitor_next_host() {
  if (probe_) {
    const Presence presence = probe_->poll();
    if (presence == Presence::joined) return;
    if (presence != Presence::absent) mark_gone(monitored_rank_, last_departure_ = presence);
    probe_.reset();
    next_probe_at_ = ticks() + (presence == Presence::dead ? 0 : kPauseBetweenProbes);
  }
  for (int distance = 1; distance < map_.hosts() && !probe_ && ticks() >= next_probe_at_;
       ++distance) {
    const std::optional<int> monitor = monitor_of((host_ + distance) % map_.hosts());
    if (monitor) probe_.emplace(liveness_addresses_[monitored_rank_ = *monitor], last_departure_);
  }
}

void FailureDetector::forward_deaths() {
  for (const int rank : member_.ranks_that_are(Presence::dead)) {
    if (forwarded_deaths_.contains(rank)) continue;
    forwarded_deaths_.insert(rank);
    for (const int host : neighbours()) {
      if (const std::optional<int> monitor = monitor_of(host))
        send_control(*monitor, {.kind = ControlKind::death, .value = static_cast<uint64_t>(rank)});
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

void FailureDetector::send_failure(int rank, ControlKind kind) {
  const AgreedFailure& agreed_failure = staging_.agreed_failure();
  send_control(rank, {kind},
               as_wire(agreed_failure.state == AgreedFailure::State::fixed
                           ? agreed_failure.error
                           : PackedError(member_.first_failure_here())));
}

void FailureDetector::on_failure_message(int from, const Error& error) {
  if (map_.host_of(from) <= arbiter()) adopt(error);
  member_.fail(error);
  notices_[map_.host_of(from)].is_informed = true;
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

// Sends the failure to the neighbouring hosts and to the arbiter. While a host has not acknowledged
// it, that host's ranks are tried one after another. Returns whether all of those hosts know.
bool FailureDetector::forward_failure() {
  bool all_know = true;
  std::set<int> hosts = neighbours();
  if (const int first = arbiter(); first != host_) hosts.insert(first);
  for (const int host : hosts) {
    FailureNotice& notice = notices_[host];
    if (notice.is_informed || !monitor_of(host)) continue;
    all_know = false;
    const std::vector<int>& ranks = map_.ranks_on(host);
    while (notice.next_local_rank < ranks.size() &&
           presence_of(ranks[notice.next_local_rank]) != Presence::joined)
      ++notice.next_local_rank;
    if (notice.next_local_rank == ranks.size() || ticks() - notice.sent_at < kAskEvery) continue;
    notice.sent_at = ticks();
    send_failure(ranks[notice.next_local_rank++]);
  }
  return all_know;
}

void FailureDetector::spread_failure() noexcept {
  if (!member_.failed() || staging_.agreed_failure().has_spread) return;
  caught([&] {
    const Deadline deadline(kTimeToSpread);
    for (Backoff backoff; !deadline.expired(); backoff.pause()) {
      progress();
      if (engine_.with_transport([&](Transport& /*transport*/) { return forward_failure(); }))
        break;
    }
  });
  staging_.agreed_failure().has_spread = true;
}

}  // namespace unisono::internal
