// The watchdog's launching and completing of calls. supervision.cc has its deadlines.
#include "cuda/backend/watchdog.hpp"

#include "os/process.hpp"

namespace unisono::internal {

Watchdog::Watchdog(const GpuRankInfo& info, DeviceTransport& transport)
    : info_(info),
      transport_(transport),
      events_(info.device),
      replay_page_(std::make_shared<Resources>(info.device)) {
  if (info.control.size() > 1) agreement_.emplace(info);
  const auto cause = caught([&] {
    info.steps().together([&] {
      const ScopedCudaContext in_context(info.device);
      replay_word_ = static_cast<uint32_t*>(allocate_mapped(sizeof(*replay_word_), *replay_page_));
      order_.emplace(info.device).keep_with_graphs(replay_page_);
      order_->keep_with_graphs(transport.memory());
      supervisor_ = start_thread("unisono-watch", [this] { supervise(); });
      poller_ = start_thread("unisono-streams", [this] {
        do {
          poll();
          transport_.check_device();
        } while (pause());
      });
    });
  });
  if (!cause) return;
  stop();
  throw Error(*cause);
}

Watchdog::~Watchdog() {
  drain();
  stop();
  // To free memory waits for the device, where NVSHMEM may have left a kernel for good.
  if (info_.control.health().failure()) replay_page_->leak();
}

void Watchdog::stop() {
  (std::scoped_lock(mutex_), closing_ = true);
  changed_.notify_all();
  for (std::thread* thread : {&supervisor_, &poller_}) {
    if (thread->joinable()) thread->join();
  }
}

// Sleeps between the turns of one of the two threads. Returns false if that is to end.
bool Watchdog::pause() {
  using std::chrono::microseconds;
  std::unique_lock lock(mutex_);
  if (!closing_) changed_.wait_for(lock, microseconds(pending_count_ != 0 ? 200 : 5000));
  return !closing_;
}

void Watchdog::drain() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return pending_count_ == 0; });
}

// A library may notice a death a moment before the control plane does, as an error of its own.
void Watchdog::fail_group(std::string_view name, const Error& cause) {
  constexpr Millis kTimeToNoticeDeath{100};
  GroupHealth& group = info_.control.health();
  std::optional<Error> loss;
  Backoff backoff;
  for (const Deadline notice(kTimeToNoticeDeath);
       cause.code() == Code::system && !(loss = group.check()) && !notice.expired();)
    backoff.pause();
  group.fail(loss.value_or(blame(name, info_.control.rank(), cause)));
}

void Watchdog::run_or_fail_group(FunctionRef<void()> body) {
  if (const auto cause = caught(body); cause && !has_driver_ended)
    fail_group("a call on the GPU", *cause);
}

// The call is listed as pending before it is enqueued, because enqueuing may itself wait for a
// peer, and that wait needs a deadline too.
void Watchdog::launch(Work work, const StreamCalls& calls, FunctionRef<void(CUstream)> enqueue) {
  auto* const stream = static_cast<CUstream>(work.when.stream);
  const std::scoped_lock one_at_a_time(launch_mutex_);
  report_faults();
  if (const auto failure = info_.control.health().failure()) throw Error(*failure);

  std::unique_lock lock(mutex_);
  Pending& call = queues_[stream].emplace_back(std::move(work));
  if (!call.work.peers) {
    call.number = progress_.enqueued += calls.collectives.size();
    info_.control.health().publish(progress_);
  }
  if (pending_count_++ == 0) changed_.notify_all();
  lock.unlock();

  CUevent ended = nullptr;
  const auto cause = caught([&] {
    const ScopedCudaContext in_context(info_.device);
    enqueue_call(call, calls, enqueue);
    if (!is_capturing(stream)) ended = record(stream);
  });
  lock.lock();
  if (!cause) call.ended = ended;
  if (!cause && ended != nullptr) return;

  const std::string name = name_on_gpu(call.work.name, call.number);
  const Streams::Done done = std::move(call.work.done);
  queues_[stream].pop_back();
  --pending_count_;
  changed_.notify_all();
  lock.unlock();
  if (cause) {
    fail_group(name, *cause);
    throw info_.control.health().failure().value_or(*cause);
  }
  if (done) done(std::nullopt);
}

void Watchdog::enqueue_call(Pending& call, const StreamCalls& calls,
                            FunctionRef<void(CUstream)> enqueue) {
  auto* const stream = static_cast<CUstream>(call.work.when.stream);
  for (const Call& collective : calls.collectives) {
    if (collective.refusal != nullptr) throw Error(*collective.refusal);
  }
  require_on(info_.device, stream);
  const bool is_captured = is_capturing(stream);
  CUevent begun = is_captured || !call.work.peers ? nullptr : record(stream);
  std::weak_ptr<void> uncompared;
  if (agreement_) {
    for (const Call& collective : calls.collectives)
      agreement_->add(collective, is_captured, transport_.place_of(collective));
    if (!call.work.is_ours) agreement_->hurry();
    if (!calls.transfers.empty()) uncompared = agreement_->add(calls.transfers);
  }
  {
    const std::scoped_lock lock(mutex_);
    std::tie(call.begun, call.uncompared) = std::pair(begun, uncompared);
    has_graphs_ |= is_captured;
  }

  // NCCL runs its sends in order too. One-sided calls must keep no order.
  const auto run = [&] { enqueue(stream); };
  if (call.work.peers && (!is_captured || calls.transfers.empty())) return run();
  order_->run(stream, [&] { is_captured && !call.work.is_ours ? mark_replays(call, run) : run(); });
}

void Watchdog::mark_replays(const Pending& call, FunctionRef<void()> enqueue) {
  std::unique_lock lock(mutex_);
  captured_.push_back({.work = {call.work.name, call.work.when, call.work.peers},
                       .has_begun = true,
                       .is_replay = true});
  const auto mark = static_cast<uint32_t>((2 * captured_.size()) + 1);
  lock.unlock();
  auto* const stream = static_cast<CUstream>(call.work.when.stream);
  const auto word = reinterpret_cast<CUdeviceptr>(replay_word_);
  UNISONO_CUDA(cuStreamWriteValue32, stream, word, mark, 0);
  enqueue();
  UNISONO_CUDA(cuStreamWriteValue32, stream, word, 0, 0);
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

void Watchdog::poll() {
  const std::unique_lock alone(driver_mutex_, std::try_to_lock);
  for (bool has_news = alone.owns_lock(); has_news; complete(/*gives_up=*/false)) {
    has_news = false;
    run_or_fail_group([&] { has_news = ask_driver(); });
  }
}

// Looks at the oldest call of each stream, and returns whether one has just ended. Meanwhile a call
// can leave its queue only by being given up, and then its events are never used again.
bool Watchdog::ask_driver() {
  struct Question {
    CUstream stream;
    CUevent begun;
    CUevent ended;
  };
  std::vector<Question> questions;
  std::unique_lock lock(mutex_);
  for (const auto& [stream, queue] : queues_) {
    if (queue.empty() || queue.front().ended == nullptr || queue.front().has_ended) continue;
    questions.push_back({stream, queue.front().begun, queue.front().ended});
  }
  lock.unlock();

  bool has_news = false;
  for (const auto [stream, begun, ended] : questions) {
    const ScopedCudaContext in_context(info_.device);
    const bool has_ended = has_passed(ended);
    const bool has_begun = has_ended || begun == nullptr || has_passed(begun);
    const std::scoped_lock answered(mutex_);
    CallQueue& queue = queues_[stream];
    if (queue.empty() || queue.front().ended != ended) continue;
    queue.front().has_begun = has_begun;
    has_news |= queue.front().has_ended = has_ended;
  }
  return has_news;
}

bool Watchdog::is_agreed(const Pending& call) const {
  return !agreement_ || (agreement_->covers(call.number) && call.uncompared.expired());
}

// Completes the calls that have ended, or with `gives_up` all that have been enqueued.
void Watchdog::complete(bool gives_up) {
  const std::scoped_lock in_order(completion_mutex_);
  GroupHealth& group = info_.control.health();
  const bool has_failed = group.failure().has_value();
  const auto is_over = [&](const Pending& call) {
    if (gives_up) return call.ended != nullptr;
    return call.has_ended && (has_failed || call.work.is_ours || is_agreed(call));
  };
  CallQueue calls;
  std::unique_lock lock(mutex_);
  for (auto& [stream, queue] : queues_) {
    while (!queue.empty() && is_over(queue.front())) {
      if (!has_failed) progress_.finished = std::max(progress_.finished, queue.front().number);
      calls.splice(calls.end(), queue, queue.begin());
    }
  }
  if (calls.empty()) return;
  group.publish(progress_);
  lock.unlock();

  // Look for faults only after seeing the calls end: a kernel that gives up also ends, and must not
  // pass for a success.
  report_faults();
  const std::optional<Error> failure = group.failure();
  for (const Pending& call : calls) {
    if (call.work.done) caught([&] { call.work.done(failure); });
  }
  lock.lock();
  for (const Pending& call : calls) {
    if (call.has_ended && call.begun != nullptr) spare_events_.push_back(call.begun);
    if (call.has_ended) spare_events_.push_back(call.ended);
  }
  pending_count_ -= calls.size();
  if (pending_count_ == 0) changed_.notify_all();
}

}  // namespace unisono::internal
