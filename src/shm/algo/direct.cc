// Direct (zero-copy): ranks publish the addresses of their buffers, and data moves once, with no
// staging. One meeting opens the access to the peers' buffers, and a second closes it.
#include <cstring>

#include "core/backoff.hpp"
#include "shm/algo/algorithms.hpp"
#include "shm/algo/slicing.hpp"

namespace unisono::internal {
namespace {

// How many bytes a rank processes in its peers' buffers between checks for a failure of the group.
constexpr size_t kStepBytes = 4 << 20;

// Where the blocks of one operand are. If the operand is a list, the stride is kListed and the
// address of each block is in the rank's stage.
struct BlockLayout {
  static constexpr uint64_t kListed = UINT64_MAX;

  uint64_t first;
  uint64_t stride;
};

enum Side : size_t { kInput, kOutput };

// The buffers of all ranks, as published in the opening round. They are named by pointer if all
// ranks share one process, and otherwise by symmetric address.
class PeerBuffers {
 public:
  PeerBuffers(const Team& team, const Round& round)
      : team_(team), round_(round), by_pointer_(team.member().in_one_process()) {}

  template <class Operand>
  void publish(Side side, const Operand& operand) const {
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

  // The block for `peer` in the input or output of `owner`.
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

// The scope in which this rank may access its peers' buffers.
//
// The accessing rank sets RankState::inside and then checks for a failure. A rank that abandons the
// call publishes its failure and then waits for `inside` to clear. All four steps are seq_cst, so
// at least one of the two ranks sees the other's store, and no rank touches a buffer whose call has
// returned.
class PeerAccess {
 public:
  explicit PeerAccess(const Member& member) : member_(member) { member_.state().inside = 1; }
  PeerAccess(const PeerAccess&) = delete;
  PeerAccess& operator=(const PeerAccess&) = delete;
  // Release: pairs with the load in await_peer_access().
  ~PeerAccess() { member_.state().inside.store(0, std::memory_order_release); }

  // Calls `work(offset, length)` on successive pieces of a range, and checks for a failure before
  // each.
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

// In a reduce-scatter each rank reduces its own block, and otherwise its slice of the single block.
// The rank writes the result to every output that needs it.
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

  // In place, the reduction has just read the lines that it writes, so streaming saves nothing.
  const bool is_in_place = call.in.whole.data() == call.out.whole.data();
  const Caching caching = is_in_place ? Caching::cached : team.caching_for(call);
  access.cover(begin, bytes, [&](size_t offset, size_t length) {
    for (int rank = 0; rank < team.size(); ++rank) {
      team.sources()[rank] = buffers.block(rank, kInput, me) + offset;
    }
    int rank = first;
    for (Destination& to : destinations) {
      to = {buffers.block(rank, kOutput, me) + offset, caching};
      if (++rank == team.size()) rank = 0;
    }
    team.workers().reduce(call.dtype, call.op, team.sources(), destinations, length);
  });
}

// Each rank pulls the data for its own output. In a gather the root would then do all the work, so
// there each rank pushes its block to the root instead.
void copy_directly(Team& team, const Call& call, const PeerBuffers& buffers,
                   const PeerAccess& access) {
  const int me = team.rank();
  const Caching caching = team.caching_for(call);
  access.cover(0, call.block_bytes(), [&](size_t offset, size_t length) {
    if (call.shape().out.root_only) {
      team.workers().copy(window(call.in.block(me), offset, length),
                          buffers.block(call.root, kOutput, me) + offset, caching);
      return;
    }
    copy_own(team, call, offset, length, caching);
    for (int step = 1; step < team.size(); ++step) {
      const int rank = (me + step) % team.size();
      const Bytes out = window(call.destination(rank), offset, length);
      if (out.empty()) continue;
      team.workers().copy({buffers.block(rank, kInput, me) + offset, out.size()}, out.data(),
                          caching);
    }
  });
}

}  // namespace

bool run_direct(Team& team, const Call& call) {
  team.propose(call, Algorithm::direct);
  const Round opening = team.next_round();
  const PeerBuffers buffers(team, opening);
  buffers.publish(kInput, call.in);
  buffers.publish(kOutput, call.out);
  if (!team.meet(opening)) return false;
  {
    const PeerAccess access(team.member());
    (call.shape().reduces ? reduce_directly : copy_directly)(team, call, buffers, access);
  }
  // A rank that abandons the call does not wait for ranks in other processes. It may have changed
  // its buffers while this rank was reading them, or have moved them before this rank wrote.
  std::atomic_thread_fence(std::memory_order_seq_cst);
  team.member().throw_if_failed();
  team.synchronise(team.next_round());
  return true;
}

// This wait has no deadline. A peer stops after at most one more piece of kStepBytes, and
// giving up on the peer would let it write to memory that the caller has freed.
void await_peer_access(const Team& team) {
  const Member& member = team.member();
  for (int rank = 0; rank < team.size(); ++rank) {
    if (!member.shares_process_with(rank)) continue;
    for (Backoff backoff; member.segment().state_of(rank).inside != 0;) backoff.pause();
  }
}

}  // namespace unisono::internal
