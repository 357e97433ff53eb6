// The layout of a group's shared-memory segment. The segment starts as all-zero bytes, which are a
// valid state of every type here. It holds no pointer that another process follows.
#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <bit>
#include <bitset>
#include <cstddef>
#include <cstdint>

#include <unisono/options.hpp>

#include "core/activity.hpp"
#include "core/call.hpp"
#include "core/doorbell.hpp"
#include "core/errors.hpp"
#include "core/health.hpp"
#include "core/token.hpp"
#include "os/cpu.hpp"
#include "os/process.hpp"
#include "p2p/message.hpp"

namespace unisono::internal {

// Raise the version with any change to this file or to the set-up messages.
inline constexpr uint32_t kProtocolVersion = 10;

// The name under which /proc shows a segment's file.
inline constexpr const char* kSegmentLabel = "unisono-group";

// All that a rank needs, besides the file descriptor, to map a segment. One rank chooses the spec
// for all, so ranks on cores with different cache sizes still agree on the layout.
struct SegmentSpec {
  // A spec with a new id, and with sizes that suit this machine's caches.
  static SegmentSpec for_ranks(int size, const Options& options = {});

  Token id = {};
  int32_t size = 0;
  uint64_t stage_bytes = 0;
  uint64_t first_sequence = 0;  // the round counter's start; tests set it near a power of two
};

struct Header {
  // For a reader that has only the file, such as `unisono inspect`. `version` must stay the first
  // field, and is written last.
  std::atomic<uint32_t> version;
  std::atomic<int32_t> local_size;
  std::atomic<int32_t> size;           // of the communicator, which may span hosts
  std::atomic<uint64_t> successor_at;  // the file offset of the segment that a shrink has made

  // In a shrink: 1 + the local rank whose RankState::survivors all ranks adopt, or 0 if undecided.
  std::atomic<uint32_t> first_to_decide;
  std::atomic<int32_t> detached;  // how many ranks will never touch the segment again

  // Every call reads this cache line. After set-up, only a failure or a sleeping waiter causes a
  // write.
  alignas(
      kLinePair) std::atomic<uint32_t> first_to_fail;  // 1 + that local rank, or 0 if none failed
  std::atomic<uint32_t> is_formed;                     // all ranks have joined
  Doorbell bell;

  alignas(kLinePair) std::atomic<uint64_t> lifeline_checks;  // how often all lifelines were checked
  std::array<std::atomic<uint64_t>, 128> cpus;  // a bit for each CPU that any rank may use
};

// Everything in a call that the ranks must agree on, except the counts.
struct Signature {
  static constexpr uint8_t kRefused = 7;

  static Signature of(const Call& call, Algorithm algorithm) {
    return {static_cast<uint16_t>(call.dtype),     static_cast<uint16_t>(call.root),
            static_cast<uint8_t>(call.collective), static_cast<uint8_t>(call.op),
            static_cast<uint8_t>(algorithm),       call.dimensions_hash};
  }
  // Of a call whose arguments are invalid on this rank.
  static Signature refusing(const Call& call) {
    Signature signature = of(call, {});
    signature.algorithm = kRefused;
    return signature;
  }
  bool is_refusal() const { return algorithm == kRefused; }
  bool operator==(const Signature&) const = default;

  uint16_t dtype;
  uint16_t root;
  uint32_t collective : 4;
  uint32_t op : 3;
  uint32_t algorithm : 3;  // an Algorithm, or kRefused
  uint32_t dimensions_hash : kDimensionsHashBits;
};
static_assert(kShapes.size() <= 16 && kMaxRanks <= 1 << 16);

// A rank announces that it has reached a round by storing the round's number in `sequence`. Only
// the first round of a call fills in the signature, the block size and the checksum.
struct alignas(kLinePair) Flag {
  std::atomic<uint64_t> sequence;
  Signature signature;
  uint64_t block_bytes;
  uint64_t checksum;
  std::array<std::byte, 32> payload;
};
static_assert(offsetof(Flag, payload) + sizeof(Flag::payload) == kCacheLine);

// What the first flags of some ranks say, taken together.
struct CallSummary {
  static CallSummary of(const Flag& flag) {
    return {std::bit_cast<uint64_t>(flag.signature), flag.block_bytes, flag.checksum};
  }

  void add(const CallSummary& other) {
    signatures_differ |= other.signatures_differ || other.signature != signature;
    blocks_differ |= other.blocks_differ || other.longest_block != longest_block;
    longest_block = std::max(longest_block, other.longest_block);
    checksum += other.checksum;
  }

  uint64_t signature;
  uint64_t longest_block;
  uint64_t checksum;
  bool signatures_differ = false;
  bool blocks_differ = false;
};
static_assert(sizeof(CallSummary) <= sizeof(Flag::payload));

enum class Shrinking : uint32_t { not_yet, called, withdrawn };

// The state that one rank publishes to the other ranks of its host.
struct RankState {
  bool is_blocked() const { return blocked_on_transfers != 0 || blocked_on_signals != 0; }
  Statistics statistics() const { return activity.totals(number_of_call(last_call) + enqueued); }

  // Written in each call. Read only to diagnose or recover from a stall or a failure.
  alignas(kLinePair) std::atomic<uint64_t> last_call;  // the call's number * 256 + its Collective
  std::atomic<uint64_t> returned;                      // the number of the last call that has ended
  std::atomic<uint64_t> enqueued;                      // these three are the rank's StreamProgress
  std::atomic<uint64_t> finished;
  std::atomic<bool> is_replaying;
  std::atomic<uint32_t> blocked_on_transfers;
  std::atomic<uint32_t> blocked_on_signals;
  std::atomic<uint32_t> inside;  // nonzero while the rank may access its peers' buffers
  Activity activity;

  // Written only once a collective has gone to sleep, and in a shrink.
  std::atomic<uint64_t> delayed_call;  // encoded like last_call
  std::atomic<int64_t> delayed_since;  // from ticks()

  // Read often, and seldom written.
  alignas(kLinePair) std::atomic<Presence> presence;
  std::atomic<uint32_t> puts_under_way;  // into its arrays, by other ranks of its process
  std::atomic<bool> is_closing;          // see GroupHealth::announce_closing
  Doorbell p2p_bell;
  uint64_t quota_owner;  // see CpuQuota
  Token process;
  ProcessId id;
  int32_t cache;              // see shared_cache_of(); -1 for none
  std::atomic<int32_t> rank;  // its rank in the communicator
  std::atomic<Shrinking> shrinking;
  std::atomic<Commitment> commitment;

  // For `unisono inspect`. Written before `presence`.
  uint64_t group_id;
  int32_t job_rank;
  std::array<char, 80> group_name;

  alignas(kLinePair) pthread_mutex_t lifeline;
  PackedError failure;
  std::bitset<kMaxRanksPerHost> survivors;  // by local rank
  // The ranks that it named as gone in a shrink on one host. Written before `shrinking`.
  std::bitset<kMaxRanksPerHost> named_gone;
};

// A team of more ranks uses the small stages and, if its ranks are bound to caches, two levels.
inline constexpr int kMostInSmallTeam = 16;

// Each rank has a flag of each kind for odd rounds, and one for even rounds. Only the leader of a
// set of ranks raises the last two kinds: see shm/levels.hpp.
enum class FlagKind : size_t { own, set, release };

// A segment starts with the Header, then six Flags for each rank, then a RankState for each rank.
inline size_t states_offset(size_t local_size) {
  return sizeof(Header) + (6 * local_size * sizeof(Flag));
}

// What a receiver reports back to one sender: flow-control credits.
struct alignas(kLinePair) Receipt {
  std::atomic<uint64_t> cells_read;
  std::atomic<uint64_t> eager_matched;
};

}  // namespace unisono::internal
