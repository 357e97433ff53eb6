// What a rank has done and what it waits for, as `unisono inspect` and Communicator::statistics
// read them. These types live in shared memory, and start as zeros.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <span>
#include <utility>

#include <unisono/communicator.hpp>

#include "core/deadline.hpp"

namespace unisono::internal {

// A total that one thread at a time adds to, and that any may read.
class Counter {
 public:
  // Relaxed: its writers are ordered by a lock or a turn. Release: pairs with the load in get().
  void add(uint64_t amount) {
    value_.store(value_.load(std::memory_order_relaxed) + amount, std::memory_order_release);
  }
  void subtract(uint64_t amount) { add(-amount); }
  uint64_t get() const { return value_; }

 private:
  std::atomic<uint64_t> value_;
};

struct TransferTotals {
  void add(std::span<const Transfer> batch) {
    count.add(batch.size());
    for (const Transfer& transfer : batch) bytes.add(transfer.buffer().bytes());
  }

  Counter count;
  Counter bytes;
};

// A wait that has gone to sleep, other than that of a collective on host memory. A reader may see
// the parts of two waits, but only of ones that are too short to report.
struct PublishedWait {
  static constexpr size_t kMostPeers = 8;

  // `ranks` may have any_source. A collective on a stream gives its `number` instead.
  void publish(int64_t start, std::string_view call, std::span<const int> ranks, bool blocks,
               uint64_t number = 0) {
    for (size_t i = 0; i < name.size(); ++i) name.at(i) = i < call.size() ? call[i] : '\0';
    peer_count = std::min(ranks.size(), kMostPeers);
    for (size_t i = 0; i < std::min(ranks.size(), kMostPeers); ++i) peers.at(i) = ranks[i];
    is_async = !blocks;
    sequence = number;
    since = start;
  }
  void withdraw() {
    if (since != 0) since = 0;
  }

  std::atomic<int64_t> since;  // from ticks(), or 0 if there is no wait
  std::atomic<uint64_t> sequence;
  std::atomic<uint64_t> peer_count;
  std::atomic<bool> is_async;  // no thread is known to be waiting for the call
  std::array<std::atomic<int32_t>, kMostPeers> peers;
  std::array<std::atomic<char>, 16> name;
};

struct Activity {
  // `calls` is the number of collectives, which the rank publishes anyway.
  Statistics totals(uint64_t calls) const {
    using std::chrono::nanoseconds;
    return {
        calls,
        transfers.count.get() + stream_transfers.count.get(),
        collective_bytes.get() + transfers.bytes.get() + stream_transfers.bytes.get(),
        last_arrivals.get(),
        nanoseconds(waited_nanos),
        joined_at != 0 ? Clock::now().time_since_epoch() - nanoseconds(joined_at) : nanoseconds()};
  }

  Counter collective_bytes;
  Counter last_arrivals;
  TransferTotals transfers;
  TransferTotals stream_transfers;
  std::atomic<int64_t> waited_nanos;
  std::atomic<int64_t> joined_at;  // nanoseconds on Clock

  std::atomic<bool> is_on_helper;  // no thread is known to be waiting for the running collective
  PublishedWait for_transfers;
  PublishedWait for_signal;
  PublishedWait for_stream;
};

// Adds its own lifetime to Activity::waited_nanos.
class WaitTimer {
 public:
  // True on a thread that only drives async transfers. Its waits hold nobody up, and do not count.
  static inline thread_local bool is_background = false;

  explicit WaitTimer(Activity& activity) : activity_(activity) {}
  WaitTimer(const WaitTimer&) = delete;
  WaitTimer& operator=(const WaitTimer&) = delete;
  ~WaitTimer() {
    if (!is_background) activity_.waited_nanos += (Clock::now() - start_).count();
  }

 private:
  Activity& activity_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace unisono::internal
