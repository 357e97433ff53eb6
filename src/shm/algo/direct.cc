// Direct: ranks show each other their buffers, and data moves once, with no stage between. One
// meeting opens the access and another ends it.
#include <cstring>

#include "core/backoff.hpp"
#include "shm/algo/algorithms.hpp"
#include "shm/algo/slicing.hpp"

namespace unisono::internal {
namespace {

// How much a visitor does between looks at whether the group has failed.
constexpr size_t kStepBytes = 4 << 20;

// Where the blocks of one operand are. Those of a list are named one by one, in the rank's stage.
struct BlockLayout {
  static constexpr uint64_t kListed = UINT64_MAX;

  uint64_t first;
  uint64_t stride;
};

enum Side : size_t { kInput, kOutput };

// The buffers of all ranks, as the opening round shows them: by pointer among threads, and
// otherwise by symmetric address.
class PeerBuffers {
 public:
  PeerBuffers(const Team& team, const Round& round)
      : team_(team), round_(round), by_pointer_(team.member().in_one_process()) {}

  template <class Operand>
  void show(Side side, const Operand& operand) const {
    const auto address = [&](int rank) {
      const void* pointer = operand.block(rank).data();
      return by_pointer_ ? reinterpret_cast<uint64_t>(pointer) : team_.heap().address_of(pointer);
    };
    const BlockLayout layout{address(0), operand.list ? BlockLayout::kListed : operand.stride};
    std::memcpy(layout_of(team_.rank(), side), &layout, sizeof(layout));
    for (int rank = 0; operand.list && rank < team_.size(); ++rank) {
      list_of(team_.rank(), side)[rank] = address(rank);
    }
  }

  // The block that `owner` keeps for `peer`.
  std::byte* block(int owner, Side side, int peer) const {
    BlockLayout layout{};
    std::memcpy(&layout, layout_of(owner, side), sizeof(layout));
    const uint64_t address = layout.stride == BlockLayout::kListed
                                 ? list_of(owner, side)[peer]
                                 : layout.first + (peer * layout.stride);
    return by_pointer_ ? reinterpret_cast<std::byte*>(address) : team_.heap().pointer_to(address);
  }

 private:
  std::byte* layout_of(int rank, Side side) const {
    return round_.flag(rank).payload.data() + (side * sizeof(BlockLayout));
  }
  uint64_t* list_of(int rank, Side side) const {
    return reinterpret_cast<uint64_t*>(round_.stage(rank)) + (side * team_.size());
  }

  const Team& team_;
  Round round_;
  bool by_pointer_;
};

// While it lives, this thread may follow its peers' pointers.
//
// A visitor sets `inside` and then looks for a failure. A rank that gives up publishes its failure
// and then waits for `inside` to clear. All four steps are seq_cst, so one of the two sees the
// other, and nobody touches a buffer whose call has ended.
class PeerAccess {
 public:
  explicit PeerAccess(const Member& member) : member_(member) { member_.state().inside = 1; }
  PeerAccess(const PeerAccess&) = delete;
  PeerAccess& operator=(const PeerAccess&) = delete;
  // Release: pairs with the load in await_peer_access().
  ~PeerAccess() { member_.state().inside.store(0, std::memory_order_release); }

  // Calls `work(offset, length)` over a range of bytes.
  template <class Work>
  void cover(size_t begin, size_t bytes, const Work& work) const {
    for (size_t done = 0; done < bytes; done += kStepBytes) {
      member_.throw_if_failed();
      work(begin + done, std::min(kStepBytes, bytes - done));
    }
  }

 private:
  const Member& member_;
};

// Each rank reduces its own block, or else its slice of the one block, into every output for it.
void reduce_directly(Team& team, const Call& call, const PeerBuffers& buffers,
                     const PeerAccess& access) {
  const int me = team.rank();
  const Shape& shape = call.shape();
  const Slicing slices(0, call.block_bytes(), team.size());
  const size_t begin = shape.in.per_rank ? 0 : slices.offset(me);
  const size_t bytes = shape.in.per_rank ? call.out.block(me).size() : slices.length(me);
  const bool to_all = !shape.in.per_rank && !shape.out.root_only;
  const int first = shape.out.root_only ? call.root : me;
  const auto destinations = team.destinations().first(to_all ? team.size() : 1);

  access.cover(begin, bytes, [&](size_t offset, size_t length) {
    for (int rank = 0; rank < team.size(); ++rank) {
      team.sources()[rank] = buffers.block(rank, kInput, me) + offset;
    }
    int rank = first;
    for (Destination& to : destinations) {
      to = {buffers.block(rank, kOutput, me) + offset, team.caching_for(call)};
      if (++rank == team.size()) rank = 0;
    }
    reduce(call.dtype, call.op, team.sources(), destinations, count_of(length, call.dtype));
  });
}

// Each rank fetches its own output. In a gather that would leave all to the root, so they deliver.
void copy_directly(Team& team, const Call& call, const PeerBuffers& buffers,
                   const PeerAccess& access) {
  const int me = team.rank();
  const Caching caching = team.caching_for(call);
  access.cover(0, call.block_bytes(), [&](size_t offset, size_t length) {
    if (call.shape().out.root_only) {
      copy(window(call.in.block(me), offset, length),
           buffers.block(call.root, kOutput, me) + offset, caching);
      return;
    }
    copy_own(call, me, offset, length, caching);
    for (int step = 1; step < team.size(); ++step) {
      const int rank = (me + step) % team.size();
      const Bytes out = window(call.destination(rank), offset, length);
      if (out.empty()) continue;
      copy({buffers.block(rank, kInput, me) + offset, out.size()}, out.data(), caching);
    }
  });
}

}  // namespace

bool run_direct(Team& team, const Call& call) {
  team.propose(call, Algorithm::direct);
  const Round opening = team.next_round();
  const PeerBuffers buffers(team, opening);
  buffers.show(kInput, call.in);
  buffers.show(kOutput, call.out);
  if (!team.meet(opening)) return false;
  {
    const PeerAccess access(team.member());
    (call.shape().reduces ? reduce_directly : copy_directly)(team, call, buffers, access);
  }
  // A process does not wait for its visitors. One that has given up may have changed what we read.
  std::atomic_thread_fence(std::memory_order_acquire);  // keeps those reads before this one
  team.member().throw_if_failed();
  team.synchronise(team.next_round());
  return true;
}

// The one wait without a deadline: a visitor is at most one step from leaving, and to give up on it
// would let it write to memory that the caller has freed.
void await_peer_access(const Team& team) {
  const Member& member = team.member();
  for (int rank = 0; rank < team.size(); ++rank) {
    if (!member.shares_process_with(rank)) continue;
    for (Backoff backoff; member.segment().state_of(rank).inside != 0;) backoff.pause();
  }
}

}  // namespace unisono::internal
