// The watchdog's tracking of enqueued calls, and its thread's checks for time-outs and lost peers.
#include "cuda/backend/watchdog.hpp"

#include "core/activity.hpp"
#include "os/process.hpp"

namespace unisono::internal {
namespace {

constexpr std::chrono::microseconds kPendingPollInterval{200};
constexpr Millis kPendingCheckInterval{5};
// How long to wait before blaming a rank that has exited. It may have finished its part of the call
// a moment ago, without having published that.
constexpr Millis kPeerLossGrace{50};
// How long an aborted kernel gets to end. After that its Future fails, though it may still run.
constexpr Millis kAbortGrace{1000};

bool is_captured(CUstream stream) {
  CUstreamCaptureStatus status{};
  UNISONO_CUDA(cuStreamIsCapturing, stream, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

std::string name_work(std::string_view name, uint64_t number) {
  return number != 0 ? fmt::format("{} #{} on the GPU", name, number)
                     : fmt::format("{} on the GPU", name);
}

}  // namespace

Watchdog::Watchdog(const GpuRankInfo& info, DeviceTransport& transport)
    : info_(info),
      transport_(transport),
      events_(info.device),
      thread_(start_thread("unisono-watch", [this] { serve(); })) {}

Watchdog::~Watchdog() {
  drain();
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Watchdog::drain() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return pending_count_ == 0; });
}

// The call is listed as pending before `enqueue` runs, because enqueuing may itself wait for a
// peer, and that wait needs a deadline too.
void Watchdog::launch(Work work, FunctionRef<void(CUstream)> enqueue) {
  auto* const stream = static_cast<CUstream>(work.when.stream);
  const std::scoped_lock one_at_a_time(launch_mutex_);
  transport_.report_faults();
  if (const auto failure = info_.control.health().failure()) throw Error(*failure);

  std::unique_lock lock(mutex_);
  Pending& call = queues_[stream].emplace_back(std::move(work));
  const bool is_collective = !call.work.peers;
  if (is_collective) {
    call.number = ++progress_.enqueued;
    info_.control.health().publish(progress_);
  }
  if (pending_count_++ == 0) changed_.notify_all();
  lock.unlock();

  const auto cause = caught([&] {
    const ScopedCudaContext in_context(info_.device);
    const bool captured = is_captured(stream);
    if (!captured && is_collective) order_after_last_collective(stream);
    CUevent begun = captured || is_collective ? nullptr : record(stream);
    enqueue(stream);
    CUevent ended = captured ? nullptr : record(stream);
    lock.lock();
    call.begun = begun;
    call.ended = ended;
    has_captured_ |= captured;
  });
  if (!cause && call.ended != nullptr) {
    if (is_collective) std::tie(last_stream_, last_ended_) = std::pair(stream, call.ended);
    return;
  }

  if (cause) lock.lock();
  const std::string name = name_work(call.work.name, call.number);
  const Streams::Done done = std::move(call.work.done);
  queues_[stream].pop_back();

  --pending_count_;
  changed_.notify_all();
  lock.unlock();
  if (cause) {
    info_.control.health().fail(blame(name, info_.control.rank(), *cause));
    throw info_.control.health().failure().value_or(*cause);
  }
  if (done) done(std::nullopt);
}

CUevent Watchdog::record(CUstream stream) {
  CUevent event = nullptr;
  if (const std::scoped_lock lock(mutex_); !spare_events_.empty()) {
    event = spare_events_.back();
    spare_events_.pop_back();
  }
  if (event == nullptr) event = create_event(events_);
  UNISONO_CUDA(cuEventRecord, event, stream);
  return event;
}

void Watchdog::order_after_last_collective(CUstream stream) {
  const std::scoped_lock lock(mutex_);
  // CU_STREAM_PER_THREAD names a different stream on each thread, so equal handles prove nothing.
  if (last_ended_ != nullptr && (stream != last_stream_ || stream == CU_STREAM_PER_THREAD))
    UNISONO_CUDA(cuStreamWaitEvent, stream, last_ended_, 0);
}

void Watchdog::run_or_fail_group(FunctionRef<void()> body) {
  const auto cause = caught([&] {
    const ScopedCudaContext in_context(info_.device);
    body();
  });
  if (cause) info_.control.health().fail(blame("a call on the GPU", info_.control.rank(), *cause));
}

void Watchdog::poll() {
  const std::unique_lock in_order(completion_mutex_, std::try_to_lock);
  if (!in_order) return;
  CallQueue finished;
  run_or_fail_group([&] { take_finished(finished); });
  complete(finished);
}

void Watchdog::complete(CallQueue& calls) {
  if (calls.empty()) return;
  // Look for faults only after seeing the calls end: a kernel that gives up also ends, and must not
  // pass for a success.
  run_or_fail_group([&] { transport_.report_faults(); });
  const std::optional<Error> failure = info_.control.health().failure();
  for (const Pending& call : calls) {
    if (call.work.done) caught([&] { call.work.done(failure); });
  }
  const std::scoped_lock lock(mutex_);
  recycle(calls);
}

void Watchdog::serve() {
  Deadline next_check(kPendingCheckInterval);
  std::optional<Deadline> aborted;
  for (bool closing = false; !closing;) {
    poll();
    run_or_fail_group([&] {
      transport_.report_faults();
      if (aborted || !next_check.expired()) return;
      next_check.restart();
      check_pending();
    });
    if (!aborted && info_.control.health().failure()) {
      aborted.emplace(kAbortGrace);
      caught([&] { transport_.abort(); });
    }
    if (aborted && aborted->expired()) fail_stuck_calls();

    std::unique_lock lock(mutex_);
    std::erase_if(queues_, [](const auto& entry) { return entry.second.empty(); });
    closing = closing_;
    if (!closing)
      changed_.wait_for(lock, pending_count_ != 0 ? kPendingPollInterval : kPendingCheckInterval);
  }
}

void Watchdog::fail_stuck_calls() {
  const std::scoped_lock in_order(completion_mutex_);
  CallQueue stuck;
  {
    const std::scoped_lock lock(mutex_);
    for (auto& [stream, queue] : queues_) {
      while (!queue.empty() && queue.front().ended != nullptr)
        stuck.splice(stuck.end(), queue, queue.begin());
    }
  }
  complete(stuck);
}

void Watchdog::take_finished(CallQueue& finished) {
  const std::scoped_lock lock(mutex_);
  for (auto& [stream, queue] : queues_) {
    while (!queue.empty() && queue.front().ended != nullptr && has_passed(queue.front().ended)) {
      progress_.finished = std::max(progress_.finished, queue.front().number);
      finished.splice(finished.end(), queue, queue.begin());
    }
  }
  if (!finished.empty()) info_.control.health().publish(progress_);
}

void Watchdog::recycle(CallQueue& calls) {
  for (const Pending& call : calls) {
    if (call.ended == last_ended_) last_ended_ = nullptr;
    if (call.begun != nullptr) spare_events_.push_back(call.begun);
    spare_events_.push_back(call.ended);
  }
  pending_count_ -= calls.size();
  if (pending_count_ == 0) changed_.notify_all();
}

void Watchdog::check_pending() {
  Backend& control = info_.control;
  std::unique_lock lock(mutex_);
  // A graph's replays are invisible to the watchdog. So once a call has been captured, the death of
  // any rank fails the group.
  if (const auto death = has_captured_ ? control.health().check() : std::nullopt)
    control.health().fail(*death);
  publish_wait();
  if (queues_.empty()) return;

  const std::vector<int> gone = control.health().status().gone;
  for (auto& [stream, queue] : queues_) {
    if (queue.empty()) continue;
    Pending& call = queue.front();
    if (!call.wait) call.wait.emplace(control.rank(), call.work.when.timeout, info_.options);
    if (const auto loss = find_loss(call, gone)) control.health().fail(*loss);
    if (const auto late = call.wait->check_deadline([&] { return absence_of(call); }))
      control.health().fail(*late);
  }
  lock.unlock();
  if (is_interrupted(info_.options)) control.health().fail(interruption(control.rank()));
}

// Shows `unisono inspect` the call that has been the oldest of its stream for longest.
void Watchdog::publish_wait() {
  const Pending* oldest = nullptr;
  for (auto& [stream, queue] : queues_) {
    if (queue.empty()) continue;
    Pending& call = queue.front();
    if (call.due_since == 0) call.due_since = ticks();
    if (oldest == nullptr || call.due_since < oldest->due_since) oldest = &call;
  }
  PublishedWait& published = info_.control.health().activity()->for_stream;
  if (oldest == nullptr) return published.withdraw();
  published.publish(oldest->due_since, oldest->work.name,
                    oldest->work.peers.value_or(std::vector<int>()), /*blocks=*/false,
                    oldest->number);
}

std::optional<Error> Watchdog::find_loss(Pending& call, const std::vector<int>& gone) {
  const std::optional<std::vector<int>>& peers = call.work.peers;
  std::vector<int> lost;
  for (const int rank : gone) {
    const bool needed =
        peers ? std::ranges::binary_search(*peers, rank)
              : info_.control.health().progress_of(rank).value_or(StreamProgress()).finished <
                    call.number;
    if (needed) lost.push_back(rank);
  }
  if (lost.empty()) return std::nullopt;
  // A peer may have sent its data and left in good order, while the call still waits for its own
  // stream or for another peer. That is no loss unless the control plane reports a death.
  const bool waits_for_others =
      peers && (lost.size() < peers->size() || (call.begun != nullptr && !has_passed(call.begun)));
  if (waits_for_others && !info_.control.health().check()) return std::nullopt;

  if (!call.grace) call.grace.emplace(kPeerLossGrace);
  if (!call.grace->expired()) return std::nullopt;
  return Error(Code::peer_lost,
               fmt::format("{}: {} died, exited or left", name_work(call.work.name, call.number),
                           name_ranks(lost)),
               lost);
}

Absence Watchdog::absence_of(const Pending& call) const {
  Backend& control = info_.control;
  std::string name = name_work(call.work.name, call.number);
  if (call.work.peers) return {std::move(name), *call.work.peers};

  std::vector<int> behind;
  for (int rank = 0; rank < control.size(); ++rank) {
    const std::optional<StreamProgress> progress = control.health().progress_of(rank);
    if (progress && progress->enqueued < call.number) behind.push_back(rank);
  }
  if (behind.empty())
    return {std::move(name), awaited_ranks(any_source, control.rank(), control.size()),
            "none is known to have skipped the call, so a stream is stuck or the calls differ"};
  const uint64_t made = control.health().progress_of(behind[0]).value_or(StreamProgress()).enqueued;
  return {std::move(name), behind,
          fmt::format("rank {} had enqueued {} collectives", behind[0], made)};
}

}  // namespace unisono::internal
