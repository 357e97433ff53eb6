// The shared memory in which the ranks of one host stage network traffic and record what they know
// of other ranks.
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
  std::atomic<bool> has_ended;     // there is evidence of that, and `last_commitment` is set
  std::atomic<Commitment> last_commitment;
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

// See LastMotion.
struct KnownMotion {
  std::atomic<int64_t> of_links;
  std::atomic<int64_t> of_collectives;
};

// The largest call summary, and so the most that one step of recursive doubling carries.
inline constexpr size_t kSummaryBytes = 65 << 10;
// The pipeline's memory, for each rank of the host.
inline constexpr size_t kPipelineBytes = 3584 << 10;

// Pages are allocated when first touched. Thread-safe.
class NetStaging {
 public:
  NetStaging(Segment& segment, const HostMap& map);

  AgreedFailure& agreed_failure() const {
    return *reinterpret_cast<AgreedFailure*>(buffers().data() + buffers().size());
  }
  KnownMotion& known_motion() const {
    return *reinterpret_cast<KnownMotion*>(&agreed_failure() + 1);
  }
  KnownState& known_state(int rank) const {
    return reinterpret_cast<KnownState*>(&known_motion() + 1)[rank];
  }

  // The range that holds all the buffers below, for registering with the transport.
  Bytes buffers() const { return {memory_, pipeline_bytes_ + (3 * kSummaryBytes)}; }
  // Each call divides this up anew: see ChunkPlan.
  std::byte* pipeline_memory() const { return memory_; }
  std::byte* summary_buffer(size_t which) const {
    return memory_ + pipeline_bytes_ + (which * kSummaryBytes);
  }

 private:
  size_t pipeline_bytes_;
  std::byte* memory_;
};

}  // namespace unisono::internal
