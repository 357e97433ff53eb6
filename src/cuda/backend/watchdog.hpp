// Follows the calls that one rank has put on streams, and gives them the failure contract: a thread
// completes those that their stream has passed, and fails the group over those that it never will.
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
    // Those that it waits for. A collective, which is numbered and ordered, has no list.
    std::optional<std::vector<int>> peers;
    Streams::Done done = nullptr;
  };

  Watchdog(const GpuContext& context, DeviceTransport& transport);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  // Calls `enqueue`, under a lock and in the device's context. If that throws, the peers would wait
  // in vain, so the group fails. Throws the group's failure.
  void launch(Work work, FunctionRef<void(CUstream)> enqueue);

  // Completes the work that its stream has passed, without waiting for the thread to get to it.
  void poll();

  // Returns once all work is done, and has been told so.
  void drain();

 private:
  struct Pending {
    Work work;
    uint64_t number = 0;                      // of a collective
    CUevent begun = nullptr;                  // only of work with peers
    CUevent ended = nullptr;                  // null until it has been enqueued
    std::optional<SupervisedWait> wait = {};  // from when it is the first of its stream
    std::optional<Deadline> grace = {};       // from when a rank that it needs had gone
  };
  using Lane = std::list<Pending>;

  CUevent record(CUstream stream);
  void order_after_last_collective(CUstream stream);
  void serve();
  void guarded(FunctionRef<void()> body);
  void complete(Lane& calls);
  void give_up_on_all();
  void take_finished(Lane& finished);
  void check_pending();
  std::optional<Error> find_loss(Pending& call, const std::vector<int>& gone);
  Absence absence_of(const Pending& call) const;
  void recycle(Lane& calls);

  GpuContext context_;
  DeviceTransport& transport_;
  Resources events_;
  std::mutex launch_mutex_;
  std::mutex completion_mutex_;  // keeps completions in order

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<CUstream, Lane> lanes_;
  std::vector<CUevent> spare_events_;
  StreamProgress progress_;
  CUstream last_stream_ = nullptr;  // these two are of the latest collective, while it is pending
  CUevent last_ended_ = nullptr;
  size_t untold_ = 0;
  bool has_captured_ = false;
  bool closing_ = false;
  std::thread thread_;
};

}  // namespace unisono::internal
