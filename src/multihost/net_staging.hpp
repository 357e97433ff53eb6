// The shared memory in which the ranks of one host stage network traffic and record what they know
// of other ranks. UCX is given no user buffer, so it cannot touch one after a call has failed.
#pragma once

#include <atomic>

#include "multihost/host_map.hpp"
#include "shm/team.hpp"

namespace unisono::internal {

// What this host knows of one rank. Times are from ticks(), and 0 means never.
struct KnownState {
  std::atomic<uint64_t> last_call;
  std::atomic<int64_t> asked_at;
  std::atomic<int64_t> heard_at;  // time of the last status reply, or of a local rank's heartbeat
  std::atomic<int64_t> gone_at;
  std::atomic<Presence> presence;  // `left` or `dead` once the rank is gone, `absent` before
  std::atomic<bool> blocked;
  std::atomic<bool> stalled;
  std::atomic<bool> in_call;
  std::atomic<bool> is_closing;
};

// The failure that this host reports.
struct alignas(kCacheLine) AgreedFailure {
  enum class State : uint32_t { open, being_written, fixed };

  std::atomic<State> state;
  std::atomic<bool> has_spread;
  PackedError error;
};

// The largest call summary, and so the most that one step of recursive doubling carries.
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

  // The range that holds all the buffers below, for registering with the transport.
  Bytes buffers() const { return {memory_, (chunks_ * chunk_bytes_) + (3 * kSummaryBytes)}; }
  std::byte* summary_buffer(size_t which) const { return chunk(chunks_) + (which * kSummaryBytes); }

  // result(), input() and partial() each hold one chunk of the pipeline. Several chunks are in
  // flight at once, so each has several buffers, which `sequence` selects in rotation.
  size_t chunk_bytes() const { return chunk_bytes_; }
  std::byte* result(size_t sequence) const { return chunk(sequence % 3); }
  std::byte* input(int local_rank, size_t sequence) const {
    return chunk(3 + local_size_ + (2 * local_rank) + (sequence % 2));
  }
  // The partial result of the piece (see HostMap) whose first rank is `local_rank`.
  std::byte* partial(int local_rank, size_t sequence) const {
    return input(static_cast<int>(local_size_) + local_rank, sequence);
  }
  // Receives other hosts' partial results. Its size is one chunk for each rank of this host.
  std::byte* inbox() const { return chunk(3); }

 private:
  std::byte* chunk(size_t index) const { return memory_ + (index * chunk_bytes_); }

  size_t local_size_;
  size_t chunks_ = 3 + (5 * local_size_);
  size_t chunk_bytes_;
  std::byte* memory_;
};

}  // namespace unisono::internal
