// What lies in a group's segment. It starts as zero bytes, which are a valid state of every type
// here, and nothing in it is a pointer that another process follows.
#pragma once

#include <pthread.h>

#include <array>
#include <atomic>
#include <bitset>
#include <cstddef>
#include <cstdint>

#include <unisono/options.hpp>

#include "core/call.hpp"
#include "core/doorbell.hpp"
#include "core/errors.hpp"
#include "core/health.hpp"
#include "core/token.hpp"
#include "os/cpu.hpp"
#include "p2p/message.hpp"

namespace unisono::internal {

// Raise it with any change to this file or to the set-up messages.
inline constexpr uint32_t kProtocolVersion = 2;

// What /proc calls the file of a segment.
inline constexpr const char* kSegmentLabel = "unisono-group";

// All that a rank needs, beside the descriptor, to map a segment. The first rank chooses it, so
// ranks on unlike cores still agree.
struct SegmentSpec {
  // With a new id, and sizes that suit this machine's caches.
  static SegmentSpec for_ranks(int size);

  Token id = {};
  int32_t size = 0;
  uint64_t stage_bytes = 0;
  uint64_t first_sequence = 0;  // tests start near a power of two
};

struct Header {
  // For a reader that has only the file. The version stays first, and is written last.
  std::atomic<uint32_t> version;
  std::atomic<int32_t> local_size;
  std::atomic<int32_t> size;           // of the communicator, which may span hosts
  std::atomic<uint64_t> successor_at;  // where in the file a shrink has put the next segment

  std::atomic<uint32_t> first_to_decide;  // the seat whose RankState::survivors count, plus 1

  // Every call reads these, and only trouble or sleep writes them.
  alignas(kApart) std::atomic<uint32_t> first_to_fail;  // that rank plus 1
  std::atomic<uint32_t> is_formed;                      // all ranks have joined
  Doorbell bell;

  alignas(kApart) std::atomic<uint64_t> lifeline_checks;  // of the lifelines
  std::array<std::atomic<uint64_t>, 128> cpus;            // a bit for each that any rank may run on
};

// All of a call that ranks must agree on, bar its counts.
struct Signature {
  static Signature of(const Call& call, Algorithm algorithm) {
    return {static_cast<uint8_t>(call.collective), static_cast<uint8_t>(call.dtype),
            static_cast<uint8_t>(call.op), static_cast<uint8_t>(algorithm), call.root};
  }
  bool operator==(const Signature&) const = default;

  uint8_t collective;
  uint8_t dtype;
  uint8_t op;
  uint8_t algorithm;  // `automatic` if the rank refuses the call
  int32_t root;
};

// How a rank says that it has reached a round. Only the first round of a call fills in more than
// the sequence number.
struct alignas(kApart) Flag {
  std::atomic<uint64_t> sequence;
  Signature signature;
  uint64_t block_bytes;
  uint64_t checksum;
  std::array<std::byte, 32> payload;
};
static_assert(offsetof(Flag, payload) + sizeof(Flag::payload) == kCacheLine);

enum class Shrinking : uint32_t { not_yet, called, withdrawn };

// These two read a RankState::last_call.
inline uint64_t number_of_call(uint64_t last_call) { return last_call >> 8; }
inline std::string name_last_call(uint64_t last_call) {
  return name_call(static_cast<Collective>(last_call & 0xff), number_of_call(last_call));
}

// What others need to know about one rank.
struct RankState {
  bool is_blocked() const { return blocked_on_mail != 0 || blocked_on_signals != 0; }

  // Written in each call, and read only in trouble.
  alignas(kApart) std::atomic<uint64_t> last_call;  // its number * 256 + its Collective
  std::atomic<uint64_t> returned;                   // the number of the last call that has ended
  std::atomic<uint64_t> enqueued;                   // these two are its StreamProgress
  std::atomic<uint64_t> finished;
  std::atomic<uint32_t> blocked_on_mail;
  std::atomic<uint32_t> blocked_on_signals;
  std::atomic<uint32_t> inside;  // it may be touching its peers' buffers

  // Written only once a wait has gone to sleep. Times are from ticks().
  std::atomic<uint64_t> delayed_call;  // as last_call
  std::atomic<int64_t> delayed_since;
  std::atomic<int64_t> blocked_since;
  std::atomic<int32_t> blocked_by;  // a rank, or any_source

  // Read often, and seldom written.
  alignas(kApart) std::atomic<Presence> presence;
  std::atomic<uint32_t> mismatch_reports;  // how many have been made about its eager sends
  Doorbell mail_bell;
  Token process;
  int32_t pid;
  std::atomic<int32_t> rank;  // its rank in the communicator
  std::atomic<Shrinking> shrinking;

  alignas(kApart) pthread_mutex_t lifeline;
  PackedError failure;
  std::bitset<kMaxRanksPerHost> survivors;  // by seat
};

// The header comes first, then two flags for each seat, and then the seats.
inline size_t states_offset(size_t seats) { return sizeof(Header) + (2 * seats * sizeof(Flag)); }

// A receiver's news for one sender.
struct alignas(kApart) Receipt {
  std::atomic<uint64_t> cells_read;
  std::atomic<uint64_t> eager_matched;

  // An eager message that did not fit its receive. The receiver sets the flag; the sender clears
  // it.
  std::atomic<uint32_t> has_report;
  Envelope sent;
  Envelope wanted;
};

}  // namespace unisono::internal
