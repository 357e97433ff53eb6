// The collective kernels, which the host finds by name. Each block takes every gridDim.x-th chunk
// of the message. All run all-reduce, and all but direct run reduce. Packets, one-shot and direct
// also run reduce-scatter and all-gather.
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

// One block's rounds of packets, which carry their flags inside the data. A round takes a single
// one-way trip and no fence, but sends twice the bytes. Rounds alternate between two sets of slots.
// A rank sends in round r + 2 only once it has its peers' packets of r + 1, each of which was sent
// after the packet of r in the same place had been read, or after their earlier kernels had ended.
class PacketRounds {
 public:
  UNISONO_DEVICE PacketRounds(const Arguments& call, BlockTeam& team)
      : call_(call), team_(team), first_(counter() + 1) {}

  // How many packs each round moves, if it needs `packs`. Flags wrap, so a packet that was last
  // written 2^32 rounds ago would pass for a new one. To prevent that, a few rounds in every 65536
  // overwrite their whole slots, of both sets.
  UNISONO_DEVICE unsigned length(unsigned packs) const {
    return first_ % 65536 >= 65532 ? kPacketsPerSlot : packs;
  }

  UNISONO_DEVICE PacketSlot to(unsigned round, unsigned receiver) const {
    return {slot(round, call_.group.rank, receiver), first_ + round};
  }

  // Sends from(r) to each rank r as the call's first round, and checks the headers.
  template <class From>
  UNISONO_DEVICE bool start(unsigned packs, unsigned rounds, const From& from) const {
    for_each_batch(packs, call_.group.ranks, from, [&](Batch& batch) {
      batch.for_each([&](Pack pack, unsigned rank, unsigned i) { to(0, rank).store(i, pack); });
    });
    if (!team_.check_headers()) return false;
    if (threadIdx.x == 0) counter() = first_ + rounds - 1;
    return true;
  }

  // Calls `body` on each Batch of what the ranks send in `round`, until a wait fails.
  template <class Body>
  UNISONO_DEVICE Wait receive(unsigned round, unsigned packs, const Body& body) const {
    const auto from = [&](unsigned sender) { return slot(round, sender, call_.group.rank); };
    Wait wait;
#pragma unroll 1
    for (unsigned first = threadIdx.x; first < packs;) {
      Batch batch(call_.group.ranks, first, packs);
      wait = team_.await([&] { return receive_packets(batch, from, first_ + round); });
      if (wait.end != Wait::agrees) break;
      body(batch);
      first += batch.rows() * blockDim.x;
    }
    return wait;
  }

 private:
  UNISONO_DEVICE uint32_t& counter() const { return team_.own_packets().packet_rounds[blockIdx.x]; }

  UNISONO_DEVICE HalfPacket* slot(unsigned round, unsigned sender, unsigned receiver) const {
    return call_.packets[receiver]->slots[blockIdx.x][(first_ + round) % 2][sender];
  }

  const Arguments& call_;
  BlockTeam& team_;
  uint32_t first_;  // the flag of the call's first round
};

// Packets: one-shot, in one round of packets. The host picks it, or the next kernel, only if each
// block's part fits in one chunk.
UNISONO_DEVICE void packets(const Arguments& call, BlockTeam& team) {
  const PacketRounds rounds(call, team);
  team.send_headers();
  for_each_chunk(call, kPacketsPerSlot, [&](Chunk chunk) {
    const unsigned packs = rounds.length(chunk.packs);
    const auto out = [&](unsigned rank) { return chunk.of(call.out[rank]); };
    if (!rounds.start(packs, 1, [&](unsigned rank) { return chunk.of(call.in[rank]); }))
      return false;
    team.conclude(rounds.receive(0, packs, [&](Batch& batch) {
      if (call.reduces) return reduce_into(call.group, batch, 1, out);
      batch.for_each([&](Pack pack, unsigned rank, unsigned i) { out(rank).store(i, pack); });
    }));
    return false;
  });
}

// Two-shot in two rounds of packets. A thread sends on each result as soon as it has it.
UNISONO_DEVICE void two_shot_packets(const Arguments& call, BlockTeam& team) {
  const AllReduceArguments& group = call.group;
  const PacketRounds rounds(call, team);
  team.send_headers();
  for_each_chunk(call, kPacketsPerSlot * group.ranks, [&](Chunk chunk) {
    const unsigned each = least(kPacketsPerSlot, share_of(chunk.packs, group.ranks));
    const unsigned packs = rounds.length(each);
    const auto in = [&](unsigned owner) { return chunk.slice(owner, each).of(call.in[0]); };
    if (!rounds.start(packs, 2, in)) return false;
    Wait wait = rounds.receive(0, packs, [&](Batch& batch) {
      reduce_into(group, batch, group.ranks, [&](unsigned rank) { return rounds.to(1, rank); });
    });
    if (wait.end == Wait::agrees) {
      wait = rounds.receive(1, packs, [&](Batch& batch) {
        batch.for_each([&](Pack pack, unsigned owner, unsigned i) {
          chunk.slice(owner, each).of(call.out[0]).store(i, pack);
        });
      });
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

// One block of max_threads fits on any multiprocessor. CLAIMS is for the kernels that run on a
// caller's workspaces too.
#define UNISONO_KERNEL(NAME, CLAIMS)                                   \
  extern "C" __global__ void __launch_bounds__(max_threads, 1)         \
      unisono_##NAME(const __grid_constant__ Arguments call) {         \
    if ((CLAIMS) && call.claim != 0 && !claim_workspace(call)) return; \
    BlockTeam team(call);                                              \
    if (!team.has_failed()) NAME(call, team);                          \
    team.hold_after_fault();                                           \
    if ((CLAIMS) && call.claim != 0) release_workspace(call);          \
  }

UNISONO_KERNEL(packets, false)
UNISONO_KERNEL(two_shot_packets, false)
UNISONO_KERNEL(one_shot, true)
UNISONO_KERNEL(two_shot, true)
UNISONO_KERNEL(multimem, true)
UNISONO_KERNEL(direct, false)

}  // namespace unisono::cuda::kernels
