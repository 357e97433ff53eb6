// The watchdog tracks the calls that one rank has enqueued on streams. Its thread completes each
// call once the stream has passed it, and fails the group when a call times out or loses a peer.
#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "core/wait.hpp"
#include "cuda/backend/device_transport.hpp"

namespace unisono::internal {

// Thread-safe.
class Watchdog {
 public:
  struct Work {
    std::string_view name;
    When when;
    // The ranks that a point-to-point or one-sided call waits for, sorted. A collective has
    // nullopt: it needs all ranks, gets a sequence number, and runs after the previous collective.
    std::optional<std::vector<int>> peers;
    Streams::Done done = nullptr;
  };

  Watchdog(const GpuRankInfo& info, DeviceTransport& transport);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  // Calls `enqueue` under a lock, with the device's CUDA context current, and tracks the work. If
  // `enqueue` throws, the peers would wait in vain, so the group fails. Throws if the group has
  // failed.
  void launch(Work work, FunctionRef<void(CUstream)> enqueue);

  // Completes the calls that their streams have passed, without waiting for the watchdog's thread.
  void poll();

  // Returns once every call has ended and its `done` callback has returned.
  void drain();

 private:
  struct Pending {
    Work work;
    uint64_t number = 0;      // a collective's sequence number, from 1; otherwise 0
    CUevent begun = nullptr;  // recorded before the call; null for a collective
    CUevent ended = nullptr;  // recorded after the call; null until that is enqueued
    std::optional<SupervisedWait> wait = {};  // starts when the call is the oldest of its stream
    int64_t due_since = 0;                    // the start of `wait`, from ticks()
    std::optional<Deadline> grace = {};  // starts when a rank that the call needs is found gone
  };
  using CallQueue = std::list<Pending>;

  CUevent record(CUstream stream);
  void order_after_last_collective(CUstream stream);
  void serve();
  void run_or_fail_group(FunctionRef<void()> body);
  void complete(CallQueue& calls);
  void fail_stuck_calls();
  void take_finished(CallQueue& finished);
  void check_pending();
  void publish_wait();
  std::optional<Error> find_loss(Pending& call, const std::vector<int>& gone);
  Absence absence_of(const Pending& call) const;
  void recycle(CallQueue& calls);

  GpuRankInfo info_;
  DeviceTransport& transport_;
  Resources events_;
  std::mutex launch_mutex_;
  std::mutex completion_mutex_;  // keeps completions in order

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<CUstream, CallQueue> queues_;
  std::vector<CUevent> spare_events_;
  StreamProgress progress_;
  // The stream and the end event of the latest collective. The event is null once that has
  // completed.
  CUstream last_stream_ = nullptr;
  CUevent last_ended_ = nullptr;
  size_t pending_count_ = 0;
  bool has_captured_ = false;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace unisono::internal
