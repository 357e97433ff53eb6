// Checks that the ranks enqueue the same calls, for the libraries that do not.
//
// A rank lists each call as it enqueues it. A thread compares the lists in batches, off the
// stream's path, on a host group of its own. A send's description travels to its receiver in the
// same group.
#pragma once

#include <condition_variable>
#include <deque>
#include <list>
#include <mutex>
#include <thread>

#include "cuda/backend/device_transport.hpp"

namespace unisono::internal {

// The name of a call in messages. `number` is 0 unless it is a collective.
std::string name_on_gpu(std::string_view name, uint64_t number);

// A difference fails the control plane. If a rank goes away, the checks end and all calls count as
// agreed, since the watchdog knows best whether that matters. Thread-safe.
class Agreement {
 public:
  // A collective on the control plane.
  explicit Agreement(const GpuRankInfo& info);
  Agreement(const Agreement&) = delete;
  Agreement& operator=(const Agreement&) = delete;
  ~Agreement();

  // Lists the next collective. `place` is as from DeviceTransport::place_of().
  void add(const Call& call, bool is_captured, uint64_t place);
  // For a call that somebody will wait for. Others are compared a few milliseconds later.
  void hurry() { changed_.notify_all(); }
  // Whether all ranks have been seen to make the same first `count` collectives.
  bool has_seen(uint64_t count) const { return agreed_ >= count; }
  // The same, or the checks have ended.
  bool covers(uint64_t count) const { return has_seen(count) || has_ended_; }
  // The ranks that have not listed the next collective, if this rank has. It may ask other hosts.
  std::vector<int> late_ranks() const;

  // The result expires once the transfers have been compared.
  std::weak_ptr<void> add(std::span<const Transfer> transfers);
  // Makes some progress with that.
  void poll_transfers();

 private:
  struct Entry {
    uint64_t count;
    uint64_t label;
    uint64_t place;
    uint64_t checksum;
    int32_t root;
    DType dtype;
    Op op;
    Collective collective;
    bool is_captured;
    bool has_lists;
  };
  struct Exchange;

  void serve();
  void compare_batch();
  void compare(const Entry& own, uint64_t number) const;

  GpuRankInfo info_;
  std::unique_ptr<Backend> group_;
  std::atomic<uint64_t> agreed_{0};

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Entry> entries_;  // after the agreed ones
  std::list<std::shared_ptr<Exchange>> exchanges_;
  std::atomic<bool> has_ended_{false};
  std::thread thread_;
};

}  // namespace unisono::internal
