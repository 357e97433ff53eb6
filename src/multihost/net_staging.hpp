// The memory that the ranks of one host share for the network's sake. UCX touches nothing else, so
// after a failure no user's buffer is in its hands.
#pragma once

#include <atomic>
#include <memory>

#include "multihost/host_map.hpp"
#include "shm/team.hpp"

namespace unisono::internal {

// What this host has heard of one rank. Times are from ticks(), and 0 is never.
struct KnownState {
  std::atomic<uint64_t> last_call;
  std::atomic<int64_t> asked_at;
  std::atomic<int64_t> heard_at;  // for a rank of this host, its own heartbeat
  std::atomic<int64_t> gone_at;
  std::atomic<Presence> fate;  // `left` or `dead`, once it is gone
  std::atomic<bool> blocked;
  std::atomic<bool> stalled;
  std::atomic<bool> in_call;
};

// The failure that this host reports.
struct alignas(kCacheLine) AgreedFailure {
  enum class State : uint32_t { open, being_written, fixed };

  std::atomic<State> state;
  std::atomic<bool> has_spread;
  PackedError error;
};

// The most that a step of a call's opening carries.
inline constexpr size_t kSummaryBytes = 33 << 10;

// Pages are allocated when first touched. Thread-safe.
class NetStaging {
 public:
  NetStaging(Segment& segment, const HostMap& map);

  AgreedFailure& agreed_failure() const {
    return *reinterpret_cast<AgreedFailure*>(buffers().data() + buffers().size());
  }
  KnownState& known_state(int rank) const {
    return reinterpret_cast<KnownState*>(&agreed_failure() + 1)[rank];
  }

  // All that follows.
  Bytes buffers() const { return {memory_, (chunks_ * chunk_bytes_) + (3 * kSummaryBytes)}; }
  std::byte* summary_buffer(size_t which) const { return chunk(chunks_) + (which * kSummaryBytes); }

  // Each of these holds a chunk. They take turns, since several chunks are under way at once.
  size_t chunk_bytes() const { return chunk_bytes_; }
  std::byte* result(size_t turn) const { return chunk(turn % 3); }
  std::byte* input(int seat, size_t turn) const {
    return chunk(3 + seats_ + (2 * seat) + (turn % 2));
  }
  // Of the piece that starts at `seat`.
  std::byte* partial(int seat, size_t turn) const {
    return input(static_cast<int>(seats_) + seat, turn);
  }
  // For other hosts' partial results. It holds a chunk for each seat.
  std::byte* inbox() const { return chunk(3); }

 private:
  std::byte* chunk(size_t index) const { return memory_ + (index * chunk_bytes_); }

  size_t seats_;
  size_t chunks_ = 3 + (5 * seats_);
  size_t chunk_bytes_;
  std::byte* memory_;
};

}  // namespace unisono::internal
