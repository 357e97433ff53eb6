// The watchdog orders and tracks the calls that one rank enqueues on streams. It has two threads,
// because a call of the driver may block for as long as a kernel waits. One asks the driver which
// calls their streams have passed. The other never calls it, and keeps the deadlines, finds lost
// peers and aborts.
#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <thread>
#include <vector>

#include "core/wait.hpp"
#include "cuda/backend/agreement.hpp"
#include "cuda/driver/call_order.hpp"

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
    // Whether our kernels run it, which compare the ranks' calls and keep the time-out themselves.
    bool is_ours = false;
  };

  // A collective on the control plane.
  Watchdog(const GpuRankInfo& info, DeviceTransport& transport);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  // Calls `enqueue` under a lock, with the device's CUDA context current, and tracks the work,
  // which consists of `calls`. If `enqueue` throws, the peers would wait in vain, so the group
  // fails. Throws if the group has failed.
  void launch(Work work, const StreamCalls& calls, FunctionRef<void(CUstream)> enqueue);

  // Completes the calls that their streams have passed, without waiting for the watchdog's thread.
  void poll();

  // Fails the group if something has gone wrong on the device.
  void report_faults() {
    run_or_fail_group([&] { transport_.report_faults(); });
  }

  // Returns once every call has ended and its `done` callback has returned.
  void drain();

 private:
  struct Pending {
    Work work;
    uint64_t number = 0;      // a collective's sequence number, from 1; otherwise 0
    CUevent begun = nullptr;  // recorded before the call; null for a collective
    CUevent ended = nullptr;  // recorded after the call; null until that is enqueued
    bool has_begun = false;
    bool has_ended = false;
    bool is_replay = false;
    std::weak_ptr<void> uncompared = {};      // see Agreement::add()
    std::optional<SupervisedWait> wait = {};  // starts when the call is the oldest of its stream
    int64_t due_since = 0;                    // the start of `wait`, from ticks()
    std::optional<Deadline> grace = {};  // starts when a rank that the call needs is found gone
  };
  using CallQueue = std::list<Pending>;

  void enqueue_call(Pending& call, const StreamCalls& calls, FunctionRef<void(CUstream)> enqueue);
  void mark_replays(const Pending& call, FunctionRef<void()> enqueue);
  CUevent record(CUstream stream);
  void fail_group(std::string_view name, const Error& cause);
  void run_or_fail_group(FunctionRef<void()> body);
  bool pause();
  void stop();

  bool ask_driver();
  bool is_agreed(const Pending& call) const;
  void complete(bool gives_up);

  void supervise();
  void note_replay();
  void check_pending();
  void publish_wait(std::span<Pending* const> due);
  static std::string name_of(const Pending& call);
  std::optional<Error> find_loss(Pending& call, const std::vector<int>& gone);
  Absence absence_of(const Pending& call) const;

  GpuRankInfo info_;
  DeviceTransport& transport_;
  std::optional<Agreement> agreement_;  // a group of one has none
  Resources events_;
  // While a graph is inside a call, the GPU keeps here 2 * (1 + its index in `captured_`) + 1. The
  // host clears the lowest bit, to tell one long replay from many.
  uint32_t* replay_word_ = nullptr;
  std::shared_ptr<Resources> replay_page_;

  std::mutex launch_mutex_;
  std::optional<CallOrder> order_;
  std::mutex driver_mutex_;      // for ask_driver()
  std::mutex completion_mutex_;  // keeps completions in order

  std::mutex mutex_;  // never held in a call of the driver
  std::condition_variable changed_;
  std::map<CUstream, CallQueue> queues_;
  std::vector<Pending> captured_;  // those that are not ours
  std::optional<Pending> replayed_;
  std::vector<CUevent> spare_events_;
  StreamProgress progress_;
  size_t pending_count_ = 0;
  bool has_graphs_ = false;
  bool closing_ = false;
  std::thread poller_;
  std::thread supervisor_;
};

}  // namespace unisono::internal
