// Joining and leaving a segment, detecting dead ranks, and publishing the group's failure.
#include "shm/member.hpp"

#include <unistd.h>

#include <algorithm>
#include <bit>

#include <fmt/format.h>

#include "core/naming.hpp"
#include "core/scope_exit.hpp"
#include "core/text.hpp"
#include "os/cpu.hpp"
#include "os/process.hpp"

namespace unisono::internal {

namespace {

// How many of this process's groups have more ranks than their CPU quota. The quota is shared, so
// the process's smaller groups must spare it too.
std::atomic<int>& groups_over_quota() {
  struct Count {
    std::atomic<int> value{0};
  };
  return per_process<Count>().value;
}

}  // namespace

Member::Member(std::shared_ptr<Segment> segment, GroupPosition position, Options options)
    : segment_(std::move(segment)),
      header_(segment_->header()),
      size_(position.size),
      ranks_(size_ == local_size() ? std::vector<int>() : std::move(position.host_ranks)),
      local_rank_(local_rank_of(position.rank).value()),
      state_(segment_->state_of(local_rank_)),
      options_(std::move(options)),
      tracer_(Tracer::open(options_, position.group_id, position.rank)) {
  check_job_ranks(options_, size_);
  state().group_id = position.group_id;
  state().job_rank = job_rank_of(options_, position.rank);
  write_text(options_.name, state().group_name);
  activity().joined_at = Clock::now().time_since_epoch().count();
  // For `unisono inspect`, which also shows the ranks that never join.
  if (!ranks_.empty()) header_.size = size_;
  for (int local = 0; local < std::ssize(ranks_); ++local)
    segment_->state_of(local).rank = ranks_[local];
  const std::vector<int> cpus = allowed_cpus();
  for (const int cpu : cpus) header_.cpus.at(cpu / 64) |= uint64_t{1} << (cpu % 64);
  own_cores_ = static_cast<int>(cpus.size());
  if (local_size() > kMostInSmallTeam)
    state().cache = shared_cache_of(cpus, local_rank_).value_or(-1);
  state().process = process_identity();
  state().pid = getpid();
  if (quota_) state().quota_owner = quota_->owner;
  if (segment_->sharing() == Sharing::processes) lifeline_.emplace(state().lifeline);
  state().presence = Presence::joined;
}

Member::~Member() {
  if (is_over_quota_) --groups_over_quota();
  state().presence = Presence::left;
  ring_all();
  // After a shrink, the new segment keeps the same file open. So the last rank to leave the old
  // segment frees its pages, which any later touch would bring back.
  if (header_.successor_at != 0) check_lifelines();
  lifeline_.reset();
  int holders = 0;
  for (int local = 0; local < local_size(); ++local) {
    const RankState& other = segment_->state_of(local);
    const bool never_joined = other.presence == Presence::left && other.pid == 0;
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
  if (!local) return remote_ != nullptr ? remote_->peer_state(rank) : PeerState();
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
    if (remote_ != nullptr) remote_->progress();
    return is_over();
  };
  SupervisedWait wait(rank(), timeout, options_);
  bool is_sleeper = false;
  const ScopeExit awake([&] {
    if (is_sleeper) remote_->add_sleepers(-1);
  });
  const auto before_sleep = [&] {
    if (remote_ != nullptr && !std::exchange(is_sleeper, true)) remote_->add_sleepers(1);
    note_delay();
    check_lifelines_in_turn();
    check_peers();
    if (remote_ != nullptr) wait.deadline().restart_from(remote_->last_motion().of_collectives);
  };

  Absence absence;
  const std::optional<Error> error = caught([&] {
    wait.until(
        bell, &spin_, progress_and_test, before_sleep, [&] { return absence = describe(); },
        remote_ != nullptr ? kLongestNapAcrossHosts : kLongestNap);
  });
  if (error) fail(error->code() == Code::timeout ? loss_if_dead(absence.call, *error) : *error);
}

void Member::supervise_now(FunctionRef<void()> check_peers) {
  check_lifelines_in_turn();
  if (const std::optional<Error> error = caught(check_peers)) fail(*error);
  if (is_interrupted(options_)) fail(interruption(rank()));
}

// Records when the current collective began to wait, for `unisono inspect`.
void Member::note_delay() const {
  const uint64_t call = state_.last_call;
  if (number_of_call(call) == state_.returned || state_.delayed_call == call) return;
  state_.delayed_since = ticks();
  state_.delayed_call = call;
}

std::string Member::current_call() const { return name_last_call(state_.last_call); }

bool Member::shares_process_with(int local) const {
  const RankState& theirs = segment_->state_of(local);
  return theirs.presence != Presence::absent && theirs.process == state_.process;
}

void Member::start() noexcept {
  header_.is_formed = 1;
  for (int local = 0; local < local_size(); ++local) in_one_process_ &= shares_process_with(local);
  int cpus = 0;
  for (const auto& word : header_.cpus) cpus += std::popcount(word.load());
  int sharing_quota = 0;
  for (int local = 0; quota_ && local < local_size(); ++local)
    sharing_quota += segment_->state_of(local).quota_owner == quota_->owner ? 1 : 0;
  is_over_quota_ = quota_ && std::min(sharing_quota, cpus) > quota_->cpus;
  if (is_over_quota_) ++groups_over_quota();
  own_cores_ = std::min(own_cores_, cpus / local_size());
  if (quota_) own_cores_ = std::min(own_cores_, static_cast<int>(quota_->cpus / sharing_quota));
  spin_.configure(local_size() > cpus, &groups_over_quota());
}

Error Member::first_failure_here() const {
  return segment_->state_of(static_cast<int>(header_.first_to_fail.load()) - 1).failure.unpack();
}

// A rank writes the error to its own RankState before it claims `first_to_fail`, so a rank that
// dies here never leaves a half-written failure.
void Member::fail(const Error& error) {
  const std::scoped_lock lock(failure_mutex_);
  if (failed()) return;
  state().failure = PackedError(with_group_note(error, options_, rank()));
  uint32_t nobody = 0;
  header_.first_to_fail.compare_exchange_strong(nobody, local_rank_ + 1);
  ring_all();
}

void Member::check_lifelines() {
  for (int local = 0; local < local_size(); ++local) check_lifeline(local);
}

void Member::check_on(int rank) {
  if (const std::optional<int> local = local_rank_of(rank)) return check_lifeline(*local);
  remote_->refresh(rank);
}

void Member::check_lifeline(int local) {
  RankState& theirs = segment_->state_of(local);
  if (theirs.presence != Presence::joined || shares_process_with(local)) return;
  Lifeline::check(theirs.lifeline, [&] {
    Presence joined = Presence::joined;
    theirs.presence.compare_exchange_strong(joined, Presence::dead);
  });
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
  return presence_of(rank) > Presence::joined || is_closing(rank);
}

bool Member::is_closing(int rank) const {
  const std::optional<int> local = local_rank_of(rank);
  return local ? segment_->state_of(*local).is_closing.load() : peer_state(rank).is_closing;
}

// Avoids peer_state() for a local rank: that would read a cache line which the rank writes in every
// call.
Presence Member::presence_of(int rank) const {
  const std::optional<int> local = local_rank_of(rank);
  return local ? segment_->state_of(*local).presence.load() : peer_state(rank).presence;
}

std::vector<int> Member::ranks_that_are(Presence presence) const {
  std::vector<int> ranks;
  for (int rank = 0; rank < size_; ++rank) {
    if (presence_of(rank) == presence) ranks.push_back(rank);
  }
  return ranks;
}

Error Member::loss(std::string_view call, std::span<const int> needed) const {
  std::vector<int> dead;
  std::vector<int> left;
  for (const int rank : needed) {
    const Presence presence = presence_of(rank);
    if (presence == Presence::dead) dead.push_back(rank);
    if (presence != Presence::dead && is_gone(rank)) left.push_back(rank);
  }
  const std::vector<int>& lost = dead.empty() ? left : dead;
  const char* fate = !dead.empty()      ? (local_rank_of(dead[0]) ? "died or exited"
                                                                  : "died, exited or cannot be reached")
                     : left.size() == 1 ? "dropped its communicator"
                                        : "dropped their communicators";
  const std::string last_calls = describe_last_calls(lost);
  return {Code::peer_lost,
          fmt::format("{}: {} {}{}{}", call, name_ranks(lost), fate, last_calls.empty() ? "" : "; ",
                      last_calls),
          lost};
}

Error Member::loss_if_dead(std::string_view call, const Error& timeout) const {
  const auto is_dead = [&](int rank) { return presence_of(rank) == Presence::dead; };
  return std::ranges::any_of(timeout.ranks(), is_dead) ? loss(call, timeout.ranks()) : timeout;
}

Absence Member::absence(std::string call, std::vector<int> ranks) const {
  std::string detail = describe_last_calls(ranks);
  const std::vector<int> dead = ranks_that_are(Presence::dead);
  if (!dead.empty())
    detail += fmt::format("{}{} died or exited", detail.empty() ? "" : "; ", name_ranks(dead));
  return {std::move(call), std::move(ranks), std::move(detail)};
}

std::string Member::describe_last_calls(std::span<const int> ranks) const {
  constexpr size_t kMostShown = 8;
  std::string text;
  for (const int rank : ranks.first(std::min(ranks.size(), kMostShown))) {
    const PeerState theirs = peer_state(rank);
    if (!theirs.last_call) continue;
    const uint64_t last = *theirs.last_call;
    if (!text.empty()) text += ", ";
    text += last == 0 ? fmt::format("rank {} had made no collective call", rank)
                      : fmt::format("rank {}'s last collective was {}", rank, name_last_call(last));
    if (theirs.blocked) text += " and it was waiting for a message or signal";
  }
  return text;
}

void Member::ring_all() const {
  header_.bell.ring();
  for (int local = 0; local < local_size(); ++local) segment_->state_of(local).p2p_bell.ring();
}

}  // namespace unisono::internal
