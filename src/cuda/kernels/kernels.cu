// The collective kernels, which the host finds by name. Each block takes every gridDim.x-th chunk
// of the message. All run all-reduce; packets, one-shot and direct also run reduce-scatter and
// all-gather.
#include "cuda/kernels/block_team.cuh"
#include "cuda/kernels/multimem.cuh"

namespace unisono::cuda::kernels {

// Divides `packs` into `parts`, rounded up to 128 bytes. Chunks and slices then start on cache
// lines, unless the stages are too small for that.
template <class T>
UNISONO_DEVICE T share_of(T packs, unsigned parts) {
  constexpr unsigned kLinePacks = 128 / kPackBytes;
  return ((packs + parts - 1) / parts + kLinePacks - 1) / kLinePacks * kLinePacks;
}

// A range of packs.
struct Chunk {
  UNISONO_DEVICE Window of(const Span& span) const { return {span, first, packs}; }

  // The part that rank `owner` reduces, if every rank takes up to `each` packs.
  UNISONO_DEVICE Chunk slice(unsigned owner, unsigned each) const {
    const unsigned start = least(owner * each, packs);
    return {first + start, least(each, packs - start)};
  }

  uint64_t first;
  unsigned packs;
};

// Calls `body` for this block's chunks while it returns true. Every block gets at least one chunk,
// which may be empty, so that the ranks synchronise even in an empty call.
template <class Body>
UNISONO_DEVICE void for_each_chunk(const Arguments& call, unsigned longest, const Body& body) {
  const uint64_t packs = (call.bytes + kPackBytes - 1) / kPackBytes;
  // Long messages take the longest chunks, which spares a 64-bit division.
  const unsigned step = packs >= uint64_t{longest} * gridDim.x || packs >> 31 != 0
                            ? longest
                            : least(longest, share_of(static_cast<unsigned>(packs), gridDim.x));
  uint64_t first = least(uint64_t{step} * blockIdx.x, packs);
  while (body(Chunk{first, static_cast<unsigned>(least<uint64_t>(step, packs - first))})) {
    first += uint64_t{step} * gridDim.x;
    if (first >= packs) return;
  }
}

// Packets: one-shot, with the flags inside the data. It takes a single one-way trip and no fence,
// but sends twice the bytes, so it suits small calls. The host picks it only if each block's part
// fits in one chunk.
UNISONO_DEVICE void packets(const Arguments& call, BlockTeam& team) {
  const AllReduceArguments& group = call.group;
  uint32_t& counter = team.own_packets().packet_calls[blockIdx.x];
  const uint32_t flag = counter + 1;
  const auto slot = [&](unsigned sender, unsigned receiver) {
    return call.packets[receiver]->slots[blockIdx.x][flag % 2][sender];
  };
  team.send_headers();
  for_each_chunk(call, kPacketsPerSlot, [&](Chunk chunk) {
    // Flags wrap, so a packet that was last written 2^32 calls ago would pass for a new one. To
    // prevent that, two consecutive calls in every 65536 overwrite their whole slots: one call for
    // each parity.
    const unsigned packs = flag % 65536 >= 65534 ? kPacketsPerSlot : chunk.packs;
    const auto in = [&](unsigned rank) { return chunk.of(call.in[rank]); };
    const auto out = [&](unsigned rank) { return chunk.of(call.out[rank]); };

    for_each_batch(packs, group.ranks, in, [&](Batch& batch) {
      batch.for_each([&](Pack pack, unsigned rank, unsigned i) {
        send_packet(slot(group.rank, rank) + i, kPacketsPerSlot, pack, flag);
      });
    });
    if (!team.check_headers()) return false;
    if (threadIdx.x == 0) counter = flag;

    Wait wait;
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < packs;) {
      Batch batch(group.ranks, first, packs);
      const auto received = [&](unsigned rank) { return slot(rank, group.rank); };
      wait = team.await([&] { return receive_packets(batch, received, flag); });
      if (wait.end != Wait::agrees) break;
      if (call.reduces) {
        reduce_into(group, batch, 1, out);
      } else {
        batch.for_each([&](Pack pack, unsigned rank, unsigned i) { out(rank).store(i, pack); });
      }
      first += batch.rows() * blockDim.x;
    }
    team.conclude(wait);
    return false;
  });
}

// One-shot: each rank pushes its input to its slot in every rank's stage, and after one meeting
// reduces or gathers its own stage. Reduce-scatter and all-gather are staged in this way too.
UNISONO_DEVICE void one_shot(const Arguments& call, BlockTeam& team) {
  const AllReduceArguments& group = call.group;
  const unsigned slot = team.stage_packs() / group.ranks;
  team.send_headers();
  for_each_chunk(call, slot, [&](Chunk chunk) {
    copy(
        chunk.packs, group.ranks, [&](unsigned rank) { return chunk.of(call.in[rank]); },
        [&](unsigned rank) { return Slot(team.stage(rank) + (group.rank * slot)); });
    Pack* const stage = team.stage(group.rank);
    if (!team.meet()) return false;

    const auto received = [&](unsigned rank) { return Slot(stage + (rank * slot)); };
    const auto out = [&](unsigned rank) { return chunk.of(call.out[rank]); };
    call.reduces ? reduce(group, chunk.packs, received, 1, out)
                 : copy(chunk.packs, group.ranks, received, out);
    return true;
  });
}

// Two-shot: a reduce-scatter, then an all-gather. Each rank pushes every slice to the rank that
// owns it, reduces the slice that it owns, and pushes the result to all ranks.
UNISONO_DEVICE void two_shot(const Arguments& call, BlockTeam& team) {
  const AllReduceArguments& group = call.group;
  const unsigned slot = team.stage_packs() / group.ranks;
  const auto our_slot = [&](unsigned rank) { return Slot(team.stage(rank) + (group.rank * slot)); };
  team.send_headers();
  for_each_chunk(call, slot * group.ranks, [&](Chunk chunk) {
    const unsigned each = least(slot, share_of(chunk.packs, group.ranks));
    Pack* stage = team.stage(group.rank);
    const auto received = [&](unsigned rank) { return Slot(stage + (rank * slot)); };

    copy(
        each, group.ranks, [&](unsigned owner) { return chunk.slice(owner, each).of(call.in[0]); },
        our_slot);
    if (!team.meet()) return false;

    reduce(group, chunk.slice(group.rank, each).packs, received, group.ranks, our_slot);
    stage = team.stage(group.rank);
    if (!team.meet()) return false;

    copy(each, group.ranks, received,
         [&](unsigned owner) { return chunk.slice(owner, each).of(call.out[0]); });
    return true;
  });
}

// Multimem: two-shot, with the NVSwitch doing the work. One load reduces all ranks' stages, and one
// store fills them all. A rank reads its peers' stages only while those peers wait for it in a
// meeting.
UNISONO_DEVICE void multimem(const Arguments& call, BlockTeam& team) {
  const AllReduceArguments& group = call.group;
  auto* const own = static_cast<Pack*>(group.bound_stages);
  auto* const all = static_cast<Pack*>(group.multicast_stages);
  const auto meet = [&] { return team.meet([] { fence_aliases(); }); };
  team.send_headers();
  for_each_chunk(call, team.stage_packs(), [&](Chunk chunk) {
    const uint64_t inputs = team.stage_offset();
    const auto in = [&](unsigned /*only*/) { return chunk.of(call.in[0]); };
    for_each_batch(chunk.packs, 1, in, [&](Batch& batch) {
      batch.for_each([&](Pack pack, unsigned /*only*/, unsigned i) {
        if (group.dtype == DType::boolean)
          pack = {normalise(pack.x), normalise(pack.y), normalise(pack.z), normalise(pack.w)};
        Slot(own + inputs).store(i, pack);
      });
    });
    if (!meet()) return false;

    const uint64_t results = team.stage_offset();
    const Chunk slice = Chunk{0, chunk.packs}.slice(group.rank, share_of(chunk.packs, group.ranks));
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < slice.packs; first += Batch::kPacks * blockDim.x) {
      Batch batch(1, first, slice.packs);
      multimem_load_reduce(group.dtype, group.op, all + inputs + slice.first, batch);
      batch.for_each([&](Pack pack, unsigned /*only*/, unsigned i) {
        multimem_store(all + results + slice.first + i, pack);
      });
    }
    if (!meet()) return false;

    copy(
        chunk.packs, 1, [&](unsigned /*only*/) { return Slot(own + results); },
        [&](unsigned /*only*/) { return chunk.of(call.out[0]); });
    return true;
  });
}

// Direct, on symmetric memory: no stages, and two synchronisations at any size. Between the two, a
// rank reduces its share of every rank's input (or, in an all-gather, reads its own input), and
// writes the result to the outputs that need it. No other rank touches that share, so the kernel
// also works in place.
UNISONO_DEVICE void direct(const Arguments& call, BlockTeam& team) {
  constexpr unsigned kLongestChunk = 1 << 24;
  const AllReduceArguments& group = call.group;
  if (!team.enter()) return;
  for_each_chunk(call, kLongestChunk, [&](Chunk chunk) {
    const auto in = [&](unsigned rank) { return chunk.of(call.in[rank]); };
    const auto out = [&](unsigned rank) { return chunk.of(call.out[rank]); };
    if (call.reduces) {
      reduce(group, chunk.packs, in, group.ranks, out);
      return true;
    }
    const auto own = [&](unsigned /*only*/) { return in(group.rank); };
    for_each_batch(chunk.packs, 1, own, [&](Batch& batch) {
#pragma unroll 1
      for (unsigned rank = 0; rank < group.ranks; ++rank)
        batch.for_each([&](Pack pack, unsigned /*only*/, unsigned i) { out(rank).store(i, pack); });
    });
    return true;
  });
  team.meet();
}

// One block of max_threads fits on any multiprocessor.
#define UNISONO_KERNEL(NAME)                                   \
  extern "C" __global__ void __launch_bounds__(max_threads, 1) \
      unisono_##NAME(const __grid_constant__ Arguments call) { \
    BlockTeam team(call);                                      \
    if (!team.has_failed()) NAME(call, team);                  \
  }

UNISONO_KERNEL(packets)
UNISONO_KERNEL(one_shot)
UNISONO_KERNEL(two_shot)
UNISONO_KERNEL(multimem)
UNISONO_KERNEL(direct)

}  // namespace unisono::cuda::kernels
