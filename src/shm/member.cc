// Joining and leaving a segment, waiting for the other ranks, and finding that they have failed.
#include "shm/member.hpp"

#include <algorithm>

#include "core/backoff.hpp"
#include "core/naming.hpp"
#include "core/scope_exit.hpp"
#include "core/text.hpp"
#include "os/process.hpp"

namespace unisono::internal {

Member::Member(std::shared_ptr<Segment> segment, GroupPosition position, Options options)
    : Roster(position.rank, position.size, std::move(options), position.group_id),
      segment_(std::move(segment)),
      header_(segment_->header()),
      ranks_(size() == local_size() ? std::vector<int>() : std::move(position.host_ranks)),
      local_rank_(local_rank_of(position.rank).value()),
      state_(segment_->state_of(local_rank_)) {
  check_job_ranks(this->options(), size());
  publish_names(position.group_id);
  cpu_share_.publish(*segment_, local_rank_);
  state().process = process_identity();
  state().id = ProcessId::own();
  if (segment_->sharing() == Sharing::processes) lifeline_.emplace(state().lifeline);
  state().presence = Presence::joined;
}

void Member::publish_names(uint64_t group_id) const {
  state().group_id = group_id;
  state().job_rank = job_rank_of(options(), rank());
  write_text(options().name, state().group_name);
  activity().joined_at = Clock::now().time_since_epoch().count();
  // For `unisono inspect`, which also shows the ranks that never join.
  if (!ranks_.empty()) header_.size = size();
  for (int local = 0; local < std::ssize(ranks_); ++local)
    segment_->state_of(local).rank = ranks_[local];
}

Member::~Member() {
  state().presence = Presence::left;
  ring_all();
  // After a shrink, the new segment keeps the same file open. So the last rank to leave the old
  // segment frees its pages, which any later touch would bring back.
  if (header_.successor_at != 0) check_lifelines();
  lifeline_.reset();
  int holders = 0;
  for (int local = 0; local < local_size(); ++local) {
    const RankState& other = segment_->state_of(local);
    const bool never_joined = other.presence == Presence::left && other.id.pid == 0;
    holders += other.presence == Presence::dead || never_joined ? 0 : 1;
  }
  const bool has_successor = header_.successor_at != 0;
  if (++header_.detached == holders && has_successor) segment_->discard();
}

std::optional<int> Member::local_rank_of(int rank) const {
  if (ranks_.empty()) return rank;
  const auto found = std::ranges::lower_bound(ranks_, rank);
  if (found == ranks_.end() || *found != rank) return std::nullopt;
  return static_cast<int>(found - ranks_.begin());
}

PeerState Member::peer_state(int rank) const {
  const std::optional<int> local = local_rank_of(rank);
  if (!local) return remote() != nullptr ? remote()->peer_state(rank) : PeerState();
  const RankState& theirs = segment_->state_of(*local);
  return {theirs.presence, theirs.is_blocked(), theirs.last_call, theirs.is_closing};
}

void Member::wait_slowly(Doorbell& bell, Millis timeout, FunctionRef<bool()> is_over,
                         FunctionRef<void()> check_peers, SupervisedWait::Describe describe) {
  // Sleep longer across hosts, where each check costs more and failures take longer to show
  // anyway.
  constexpr Millis kLongestNapAcrossHosts{20};
  if (is_over()) return;
  const WaitTimer timer(activity());
  const auto progress_and_test = [&] {
    if (remote() != nullptr) remote()->progress();
    return is_over();
  };
  SupervisedWait wait(rank(), timeout, options());
  bool is_sleeper = false;
  const ScopeExit awake([&] {
    if (is_sleeper) remote()->add_sleepers(-1);
  });
  const auto before_sleep = [&] {
    if (remote() != nullptr && !std::exchange(is_sleeper, true)) remote()->add_sleepers(1);
    note_delay();
    check_lifelines_in_turn();
    check_peers();
    if (remote() != nullptr) wait.deadline().restart_from(remote()->last_motion().of_collectives);
  };

  Absence absence;
  const std::optional<Error> error = caught([&] {
    wait.until(
        bell, &spin_, progress_and_test, before_sleep, [&] { return absence = describe(); },
        remote() != nullptr ? kLongestNapAcrossHosts : kLongestNap);
  });
  if (error) fail(error->code() == Code::timeout ? loss_if_dead(absence.call, *error) : *error);
}

void Member::supervise_now(FunctionRef<void()> check_peers) {
  check_lifelines_in_turn();
  if (const std::optional<Error> error = caught(check_peers)) fail(*error);
  if (is_interrupted(options())) fail(interruption(rank()));
}

// Records when the current collective began to wait, for `unisono inspect`.
void Member::note_delay() const {
  const uint64_t call = state_.last_call;
  if (number_of_call(call) == state_.returned || state_.delayed_call == call) return;
  state_.delayed_since = ticks();
  state_.delayed_call = call;
}

bool Member::shares_process_with(int local) const {
  const RankState& theirs = segment_->state_of(local);
  return theirs.presence != Presence::absent && theirs.process == state_.process;
}

void Member::start() noexcept {
  header_.is_formed = 1;
  for (int local = 0; local < local_size(); ++local) in_one_process_ &= shares_process_with(local);
  cpu_share_.settle(*segment_, spin_);
}

Error Member::first_failure_here() const {
  return segment_->state_of(static_cast<int>(header_.first_to_fail.load()) - 1).failure.unpack();
}

// A rank writes the error to its own RankState before it claims `first_to_fail`, so a rank that
// dies here never leaves a half-written failure.
void Member::fail(const Error& error) {
  if (const std::scoped_lock lock(failure_mutex_); !failed()) {
    state().failure = PackedError(with_group_note(error, options(), rank()));
    uint32_t nobody = 0;
    header_.first_to_fail.compare_exchange_strong(nobody, local_rank_ + 1);
    ring_all();
  }
  shut_peers_out();
}

Error Member::failure() const {
  shut_peers_out();
  return remote() != nullptr ? remote()->agreed_failure() : first_failure_here();
}

// A put sets the count and then looks for a failure, so no new one can start. The wait is bounded
// by the copies that threads of this process are in the middle of.
void Member::shut_peers_out() const {
  for (Backoff backoff; state_.puts_under_way != 0;) backoff.pause();
  heap_.make_private();
}

void Member::check_lifelines() {
  for (int local = 0; local < local_size(); ++local) check_lifeline(local);
}

void Member::check_on(int rank) {
  if (const std::optional<int> local = local_rank_of(rank)) return check_lifeline(*local);
  remote()->refresh(rank);
}

void Member::check_lifeline(int local) {
  RankState& theirs = segment_->state_of(local);
  Presence joined = Presence::joined;
  if (Lifeline::has_died(theirs.lifeline))
    theirs.presence.compare_exchange_strong(joined, Presence::dead);
}

void Member::check_lifelines_in_turn() {
  uint64_t seen = checks_seen_;
  if (header_.lifeline_checks.compare_exchange_strong(seen, seen + 1)) {
    check_lifelines();
    ++seen;
  }
  checks_seen_ = seen;
}

bool Member::is_gone(int rank) const {
  if (presence_of(rank) > Presence::joined) return true;
  const std::optional<int> local = local_rank_of(rank);
  return local ? segment_->state_of(*local).is_closing.load() : peer_state(rank).is_closing;
}

// Avoids peer_state() for a local rank: that would read a cache line which the rank writes in every
// call.
Presence Member::presence_of(int rank) const {
  const std::optional<int> local = local_rank_of(rank);
  return local ? segment_->state_of(*local).presence.load() : peer_state(rank).presence;
}

void Member::ring_all() const {
  header_.bell.ring();
  for (int local = 0; local < local_size(); ++local) segment_->state_of(local).p2p_bell.ring();
}

}  // namespace unisono::internal
