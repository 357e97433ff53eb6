// The failure detector's protocol: status requests, and forwarding of departures and failures.
#include "multihost/fault/failure_detector.hpp"

#include "core/backoff.hpp"
#include "net/wire.hpp"

namespace unisono::internal {
namespace {

// These three are in milliseconds.
constexpr int64_t kAskEvery = 100;
// A rank may have gone because the group failed. Its loss is reported only after this delay, so
// that the message with the real cause can arrive first.
constexpr int64_t kLossCountsAfter = 100;
constexpr int64_t kStalledAfter = 500;

// When a job ends, its ranks leave one after another, and most news of that would reach nobody.
constexpr Millis kNewsOfLeaversEvery{200};
constexpr Millis kSampleMotionEvery{50};
constexpr Millis kTimeToSpread{400};

}  // namespace

FailureDetector::FailureDetector(Member& member, const HostMap& map, const NetStaging& staging,
                                 ProgressEngine& engine)
    : member_(member),
      map_(map),
      staging_(staging),
      engine_(engine),
      host_(map.host_of(member.rank())),
      ledger_(member, map, staging),
      witnesses_(map, member.rank(), engine.locked_transport()),
      next_news_of_leavers_(kNewsOfLeaversEvery),
      next_sample_(kSampleMotionEvery) {
  staging_.known_state(member.rank()).heard_at = ticks();
  member_.set_remote(this);
  engine_.start(*this);
}

FailureDetector::~FailureDetector() {
  spread_failure();
  caught([&] { say_goodbye(); });
  engine_.stop();
  member_.set_remote(nullptr);
}

// The kernel would go on sending by itself, but not once a container's network has gone, or once
// the peer has written to the closed connection.
void FailureDetector::say_goodbye() {
  // Only data is worth the whole time-out, and none is once the group has failed.
  constexpr Millis kTimeForNotices{1000};
  constexpr Millis kTimeAfterFailure{100};
  engine_.with_transport([&](Transport& transport) {
    if (member_.failed())
      witnesses_.tell({ControlKind::failure_ack}, as_wire(packed_failure()),
                      [](int) { return true; });
    transport.say_goodbye();
  });
  uint64_t least = UINT64_MAX;
  WaitDeadline stalled(Millis::max());
  for (Backoff backoff;; backoff.pause(Millis(2))) {
    const Backlog left = engine_.with_transport([&](Transport& own) {
      sample_motion();
      return own.backlog();
    });
    stalled.restart_from(left.data + left.notices < least ? ticks() : last_motion().of_links);
    least = std::min(least, left.data + left.notices);
    stalled.has_expired();
    const Millis timeout = member_.options().timeout;
    const Millis patience = member_.failed() ? kTimeAfterFailure
                            : left.data != 0 ? timeout
                                             : std::min(timeout, kTimeForNotices);
    if (least == 0 || stalled.waited() >= patience) return;
    if (stalled.waited() > kTimeAfterFailure && is_interrupted(member_.options())) return;
  }
}

// ---- Witnesses.

void FailureDetector::announce(Commitment commitment) {
  member_.state().commitment = commitment;
  engine_.with_transport([&](Transport& /*transport*/) { witnesses_.announce(commitment); });
}

std::vector<int> FailureDetector::unheard_witnesses() {
  std::vector<int> ranks = engine_.with_transport([&](Transport&) { return witnesses_.unheard(); });
  std::erase_if(ranks, [&](int rank) { return is_gone(rank); });
  return ranks;
}

void FailureDetector::tell_left_out(std::span<const int> survivors) {
  engine_.with_transport([&](Transport& /*transport*/) {
    witnesses_.tell({ControlKind::left_out}, {},
                    [&](int rank) { return !std::ranges::binary_search(survivors, rank); });
  });
}

std::set<int> FailureDetector::left_out_by() {
  return engine_.with_transport([&](Transport& /*transport*/) { return left_out_by_; });
}

void FailureDetector::on_end(Route route, Ending ending) {
  const bool is_evidence = route.traffic == Traffic::witness && ending != Ending::broken;
  ledger_.record(route.peer, ending == Ending::left ? Presence::left : Presence::dead,
                 is_evidence ? witnesses_.commitment_of(route.peer) : std::nullopt);
}

// ---- What this host knows of each rank.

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

LastMotion FailureDetector::last_motion() const {
  return {staging_.known_motion().of_links, staging_.known_motion().of_collectives};
}

void FailureDetector::note_motion(const LastMotion& motion) const {
  KnownMotion& known = staging_.known_motion();
  if (motion.of_links > known.of_links) known.of_links = motion.of_links;
  if (motion.of_collectives > known.of_collectives) known.of_collectives = motion.of_collectives;
}

void FailureDetector::sample_motion() {
  if (!next_sample_.expired()) return;
  next_sample_.restart();
  const Motion before = std::exchange(motion_, engine_.locked_transport().motion());
  if (motion_.outages_ended != before.outages_ended) note_motion({ticks(), ticks()});
  // A call also waits for what this rank sent before it, so a backlog's new low counts.
  const uint64_t backlog = engine_.locked_transport().backlog().data;
  auto& [call, least] = least_backlog_;
  if (std::exchange(call, member_.state().last_call) != member_.state().last_call) least = backlog;
  if (motion_.of_collectives > before.of_collectives || backlog < least)
    note_motion({.of_collectives = ticks()});
  least = std::min(least, backlog);
}

// ---- Status requests and replies.

void FailureDetector::send_control(int rank, ControlHeader head, ConstBytes body) {
  if (ledger_.presence_of(rank) == Presence::joined)
    engine_.locked_transport().send_message({rank, Traffic::control}, as_wire(head), body);
}

void FailureDetector::request_status(int rank, uint64_t call) {
  std::atomic<int64_t>& asked_at = staging_.known_state(rank).asked_at;
  if (map_.host_of(rank) == host_ || ticks() - asked_at < kAskEvery) return;
  asked_at = ticks();
  engine_.with_transport([&](Transport& /*transport*/) {
    send_control(rank, {.kind = ControlKind::status_request, .value = call}, as_wire(ticks()));
  });
}

void FailureDetector::refresh_in_call(int rank) { request_status(rank, member_.state().last_call); }

void FailureDetector::refresh(int rank) {
  if (rank != any_source) {
    if (map_.host_of(rank) != host_)
      engine_.with_transport([&](Transport& own) { own.expect_route({rank, Traffic::transfers}); });
    return request_status(rank, 0);
  }
  for (int host = 0; host < map_.hosts(); ++host) {
    if (const std::optional<int> monitor = ledger_.monitor_of(host)) request_status(*monitor, 0);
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

void FailureDetector::send_status(int rank, uint64_t call, int64_t asked_at) {
  member_.check_lifelines();
  if (call != 0) fail_if_call_cannot_end(call);
  std::vector<RankSnapshot> states;
  for (const int own : map_.ranks_on(host_)) {
    const PeerState seen = member_.peer_state(own);
    states.push_back({seen.last_call.value_or(0), seen.presence, seen.blocked,
                      staging_.known_state(own).in_call, is_stalled(own), seen.is_closing});
  }
  if (member_.failed()) send_failure(rank);
  // On the asker's clock, and early by the request's transit, so that passing it on cannot renew
  // it.
  const auto [of_links, of_collectives] = last_motion();
  const auto for_asker = [&](int64_t moment) {
    return moment == 0 ? 0 : asked_at - (ticks() - moment);
  };
  const std::string reply =
      encode(LastMotion{for_asker(of_links), for_asker(of_collectives)}) + encode_all(states);
  send_control(rank, {ControlKind::status_reply}, std::as_bytes(std::span(reply)));
}

void FailureDetector::on_status_reply(int host, ConstBytes reply) {
  note_motion(take<LastMotion>(reply));
  for (const int rank : map_.ranks_on(host)) {
    const auto state = take<RankSnapshot>(reply);
    KnownState& known_state = staging_.known_state(rank);
    known_state.last_call = state.last_call;
    known_state.blocked = state.blocked;
    known_state.in_call = state.in_call;
    known_state.stalled = state.stalled;
    if (state.is_closing) known_state.is_closing = true;
    known_state.heard_at = ticks();
    ledger_.record(rank, state.presence);
  }
}

void FailureDetector::on_message(Route route, ConstBytes message) {
  const int from = route.peer;
  const auto head = take<ControlHeader>(message);
  if (head.kind == ControlKind::status_request)
    send_status(from, head.value, take<int64_t>(message));
  if (head.kind == ControlKind::status_reply) on_status_reply(map_.host_of(from), message);
  while (head.kind == ControlKind::departures && !message.empty())
    ledger_.record(take<Departure>(message));
  if (head.kind == ControlKind::commitment) {
    const auto commitment = static_cast<Commitment>(head.value);
    witnesses_.on_commitment(from, commitment);
    if (commitment == Commitment::withdrawn) ledger_.record(from, Presence::left, commitment);
  }
  if (head.kind == ControlKind::left_out) left_out_by_.insert(from);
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
           ledger_.monitor_of(host);
  };
  const Deadline deadline(Millis(1200));
  for (Backoff backoff; !deadline.expired() && !member_.failed(); backoff.pause()) {
    bool all_heard = true;
    for (int host = 0; host < map_.hosts(); ++host) {
      if (!is_silent(host)) continue;
      all_heard = false;
      for (const int rank : map_.ranks_on(host)) {
        if (deadline.elapsed() > kTimeForMonitors || rank == ledger_.monitor_of(host))
          refresh_in_call(rank);
      }
    }
    if (all_heard) break;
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

// ---- Forwarding departures and failures.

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
  if (staging_.known_state(member_.rank()).in_call || engine_.has_sleepers()) sample_motion();
  if (ledger_.monitor_of(host_) != member_.rank()) return;
  if (member_.failed()) forward_failure();
  forward_departures();
}

void FailureDetector::forward_departures() {
  const bool includes_leavers = next_news_of_leavers_.expired();
  if (includes_leavers) next_news_of_leavers_.restart();
  std::vector<Departure> news;
  for (const Departure& departure : ledger_.departures()) {
    const bool is_due = includes_leavers || member_.presence_of(departure.rank) == Presence::dead;
    if (!is_due || forwarded_[departure.rank] == departure) continue;
    news.push_back(forwarded_[departure.rank] = departure);
    if (news.size() == kMaxMessageBytes / 2 / sizeof(Departure)) break;
  }
  if (news.empty()) return;
  for (const int host : neighbours()) {
    if (const std::optional<int> monitor = ledger_.monitor_of(host))
      send_control(*monitor, {ControlKind::departures}, std::as_bytes(std::span(news)));
  }
}

int FailureDetector::arbiter() const {
  int host = 0;
  while (host != host_ && !ledger_.monitor_of(host)) ++host;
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

PackedError FailureDetector::packed_failure() const {
  const AgreedFailure& agreed_failure = staging_.agreed_failure();
  return agreed_failure.state == AgreedFailure::State::fixed
             ? agreed_failure.error
             : PackedError(member_.first_failure_here());
}

void FailureDetector::send_failure(int rank, ControlKind kind) {
  send_control(rank, {kind}, as_wire(packed_failure()));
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
    if (notice.is_informed || !ledger_.monitor_of(host)) continue;
    all_know = false;
    const std::vector<int>& ranks = map_.ranks_on(host);
    while (notice.next_local_rank < ranks.size() &&
           ledger_.presence_of(ranks[notice.next_local_rank]) != Presence::joined)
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
      if (engine_.with_transport([&](Transport& /*transport*/) { return forward_failure(); }))
        break;
    }
  });
  staging_.agreed_failure().has_spread = true;
}

}  // namespace unisono::internal
