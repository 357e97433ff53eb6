// The watchdog's checks for time-outs and lost peers. Nothing here calls the driver.
#include "core/activity.hpp"
#include "cuda/backend/watchdog.hpp"

namespace unisono::internal {
namespace {

constexpr Millis kCheckInterval{5};
// How long to wait before blaming a rank that has exited. It may have finished its part of the call
// a moment ago, without having published that.
constexpr Millis kPeerLossGrace{50};
// How long an aborted kernel gets to end. After that its Future fails, though it may still run.
constexpr Millis kAbortGrace{1000};

}  // namespace

void Watchdog::supervise() {
  Deadline next_check(kCheckInterval);
  std::optional<Deadline> aborted;
  for (bool is_open = true, is_last = false; !is_last; is_last = !is_open, is_open = pause()) {
    run_or_fail_group([&] {
      if (agreement_) agreement_->poll_transfers();
      transport_.report_faults();
      if (aborted || !next_check.expired()) return;
      next_check.restart();
      check_pending();
    });
    if (const auto failure = aborted ? std::nullopt : info_.control.health().failure()) {
      if (info_.options.abort_vendor) caught([&] { info_.options.abort_vendor(*failure); });
      caught([&] { transport_.abort(); });
      aborted.emplace(kAbortGrace);
    }
    complete(/*gives_up=*/aborted && aborted->expired());
  }
}

void Watchdog::note_replay() {
  const uint32_t word = std::atomic_ref(*replay_word_).fetch_and(~1U);
  if (word == 0) replayed_.reset();
  if (word % 2 != 0) replayed_ = captured_.at((word / 2) - 1);
  progress_.is_replaying = word != 0;
  info_.control.health().publish(progress_);
}

void Watchdog::check_pending() {
  GroupHealth& group = info_.control.health();
  std::unique_lock lock(mutex_);
  std::erase_if(queues_, [](const auto& entry) { return entry.second.empty(); });
  if (!captured_.empty()) note_replay();
  std::vector<Pending*> due;
  if (replayed_) due.push_back(&*replayed_);
  for (auto& [stream, queue] : queues_) due.push_back(&queue.front());
  publish_wait(due);
  // The replays of our own kernels are not seen here.
  if (due.empty() && !has_graphs_) return;

  const std::vector<int> gone = group.status().gone;
  transport_.note_gone(gone);
  for (Pending* call : due) {
    if (!call->wait)
      call->wait.emplace(info_.control.rank(), call->work.when.timeout, info_.options);
    if (const auto loss = find_loss(*call, gone)) group.fail(*loss);
    if (const auto late = call->wait->check_deadline([&] { return absence_of(*call); }))
      group.fail(*late);
  }
  lock.unlock();
  if (!due.empty() && is_interrupted(info_.options)) group.fail(interruption(info_.control.rank()));
}

// Shows `unisono inspect` the call that has been due for longest.
void Watchdog::publish_wait(std::span<Pending* const> due) {
  PublishedWait& published = info_.control.health().activity()->for_stream;
  if (due.empty()) return published.withdraw();
  for (Pending* call : due) {
    if (call->due_since == 0) call->due_since = ticks();
  }
  const Pending& oldest = *std::ranges::min(due, {}, &Pending::due_since);
  published.publish(
      oldest.due_since, oldest.work.name,
      oldest.is_replay ? absence_of(oldest).ranks : oldest.work.peers.value_or(std::vector<int>()),
      /*blocks=*/false, oldest.number);
}

std::string Watchdog::name_of(const Pending& call) {
  return name_on_gpu(call.work.name, call.number) + (call.is_replay ? ", in a graph" : "");
}

std::optional<Error> Watchdog::find_loss(Pending& call, const std::vector<int>& gone) {
  GroupHealth& group = info_.control.health();
  const std::optional<std::vector<int>>& peers = call.work.peers;
  std::vector<int> lost;
  for (const int rank : gone) {
    const bool is_needed =
        peers ? std::ranges::binary_search(*peers, rank)
              : call.is_replay ||
                    group.progress_of(rank).value_or(StreamProgress()).finished < call.number;
    if (is_needed) lost.push_back(rank);
  }
  if (lost.empty() || call.has_ended) return std::nullopt;
  // A peer may have sent its data and left in good order, while the call still waits for its own
  // stream or for another peer. That is no loss unless the control plane reports a death.
  const bool waits_for_others =
      peers ? lost.size() < peers->size() || (call.ended != nullptr && !call.has_begun)
            : !call.is_replay && agreement_->has_seen(call.number);
  if (waits_for_others && !group.check()) return std::nullopt;

  if (!call.grace) call.grace.emplace(kPeerLossGrace);
  if (!call.grace->expired()) return std::nullopt;
  return Error(Code::peer_lost,
               fmt::format("{}: {} died, exited or left", name_of(call), name_ranks(lost)), lost);
}

Absence Watchdog::absence_of(const Pending& call) const {
  Backend& control = info_.control;
  if (call.work.peers) return {name_of(call), *call.work.peers};

  std::vector<int> behind;
  for (int rank = 0; rank < control.size(); ++rank) {
    const std::optional<StreamProgress> progress = control.health().progress_of(rank);
    if (progress && (call.is_replay ? !progress->is_replaying : progress->enqueued < call.number))
      behind.push_back(rank);
  }
  if (!behind.empty() && !call.is_replay) {
    const uint64_t made =
        control.health().progress_of(behind[0]).value_or(StreamProgress()).enqueued;
    return {name_of(call), behind,
            fmt::format("rank {} had enqueued {} collectives", behind[0], made)};
  }
  if (behind.empty() && !is_agreed(call)) behind = agreement_->late_ranks();
  if (!behind.empty()) return {name_of(call), behind};
  return {name_of(call), awaited_ranks(any_source, control.rank(), control.size()),
          "none is known to have skipped the call, so a stream is stuck"};
}

}  // namespace unisono::internal
