// BlockTeam synchronises the thread blocks that have the same blockIdx on all ranks. They go
// through rounds as the CPU's Team does, and share nothing with the blocks of other indices.
//
// In a round, a block writes to its peers' stages (staging buffers), raises its flag in their
// workspaces, and waits for their flags in its own. That exchange of flags is a meeting. Rounds
// alternate between two stages and two sets of flags. Two are enough: no rank starts round r + 2
// before all have raised their flags for r + 1, and so are done with r.
//
// On the library's own workspaces, each call also starts with a header: its count and signature,
// sent as a packet. Every kernel sends one, so ranks that chose different kernels still learn that
// their calls differ. Headers alternate between two places, for the same reason as stages.
//
// Rounds and calls are counted in device memory, so a replayed graph continues from where the last
// call ended.
#pragma once

#include <cuda/atomic>
#include <cuda/std/chrono>

#include "cuda/kernels/packet.cuh"

namespace unisono::cuda::kernels {

template <class T>
UNISONO_DEVICE ::cuda::atomic_ref<T, ::cuda::thread_scope_system> atomically(T& value) {
  return ::cuda::atomic_ref<T, ::cuda::thread_scope_system>(value);
}

// How one thread's wait has ended.
struct Wait {
  enum End { agrees, differs, late, lost, given_up };

  End end = agrees;
  uint32_t ranks = 0;  // a bit for each rank that is absent or lost
  // The count and the signature of the peer's call, if this thread has compared them.
  uint64_t count = 0;
  uint64_t signature = 0;
};

// All threads of the block must call the same methods, except await(), which is for one thread.
// Thread r handles rank r. A method that returns false has failed the call, and the kernel must
// then end.
class BlockTeam {
 public:
  UNISONO_DEVICE explicit BlockTeam(const Arguments& call)
      : call_(call),
        group_(call.group),
        round_(own().rounds[blockIdx.x] + 1),
        header_flag_(is_private() ? own_packets().calls[blockIdx.x] + 1 : 0),
        headers_due_(is_private()) {}

  // Whether an earlier call has failed. The rounds are then out of step, and nothing may be
  // written.
  UNISONO_DEVICE bool has_failed() {
    return has_failed_ = __syncthreads_or(threadIdx.x == 0 && is_given_up()) != 0;
  }

  // See Arguments::release. Relaxed: the word guards no data.
  UNISONO_DEVICE void hold_after_fault() const {
    if (!has_failed_ || call_.release == nullptr || threadIdx.x != 0) return;
    while (atomically(*call_.release).load(::cuda::std::memory_order_relaxed) == 0)
      __nanosleep(1000);
  }

  UNISONO_DEVICE PacketArea& own_packets() const { return *call_.packets[group_.rank]; }
  UNISONO_DEVICE unsigned stage_packs() const { return group_.stage_bytes / kPackBytes; }

  // Where this block's stage for the coming round starts among the stages of all blocks, in packs.
  UNISONO_DEVICE uint64_t stage_offset() const {
    return ((blockIdx.x * uint64_t{2}) + (round_ % 2)) * stage_packs();
  }

  // The stage of `rank` for the coming round. A rank may read its own stage from the end of that
  // round's meet() until its next meet().
  UNISONO_DEVICE Pack* stage(unsigned rank) const {
    return reinterpret_cast<Pack*>(group_.workspaces[rank] + 1) + stage_offset();
  }

  UNISONO_DEVICE void send_headers() const { send_headers(header_flag_); }

  // Waits until all ranks have started the same call. This orders no memory accesses.
  UNISONO_DEVICE bool check_headers() { return conclude(has_peer() ? await_header() : Wait()); }

  // Exchanges headers, and makes what each rank wrote before its kernel visible to all ranks. No
  // write is in flight yet, so the fence here has nothing to wait for, unlike the release in
  // meet().
  UNISONO_DEVICE bool enter() {
    Wait wait;
    if (has_peer()) {
      // Pairs with the peer's acquire below, through the header.
      ::cuda::atomic_thread_fence(::cuda::std::memory_order_acq_rel, ::cuda::thread_scope_system);
      send_headers();
      wait = await_header();
      // Acquire: pairs with the peer's fence above. This is a load and not a second fence, which
      // would wait until this rank's own header is known to have arrived.
      atomically(header_of(threadIdx.x, group_.rank)->words[0])
          .load(::cuda::std::memory_order_acquire);
    }
    if (conclude(wait)) return true;
    // Withdraw the header. A late rank would take it as permission to write to this rank's buffers.
    send_headers(~header_flag_);
    return false;
  }

  // Ends the round. The first meeting of a call also checks the headers. `before_flag` runs on each
  // thread that raises a flag, after the whole block's writes.
  template <class Hook>
  UNISONO_DEVICE bool meet(const Hook& before_flag) {
    __syncthreads();  // the whole block's writes come before the flags
    Wait wait;
    if (has_peer()) {
      before_flag();
      raise_flag();
      if (headers_due_) wait = await_header();
      if (wait.end == Wait::agrees) wait = await_flag();
    }
    if (!conclude(wait)) return false;
    if (threadIdx.x == 0) own().rounds[blockIdx.x] = round_;
    ++round_;
    return true;
  }

  UNISONO_DEVICE bool meet() {
    return meet([] {});
  }

  // One thread spins until `absent()` returns 0. `absent()` has a bit for each rank still awaited.
  template <class Absent>
  UNISONO_DEVICE Wait await(const Absent& absent) const {
    // On a GPU this clock is the global timer. The Status is in host memory, across the bus, so it
    // is checked only once in many spins.
    using Clock = ::cuda::std::chrono::system_clock;
    constexpr unsigned kSpinsPerCheck = 128;
    Clock::time_point start;
    Wait verdict;
    for (uint64_t spins = 1;; ++spins) {
      const uint32_t ranks = absent();
      if (ranks == 0) return {};
      // A rank may send and then exit, so a verdict holds only for ranks that are still absent
      // after it.
      verdict.ranks &= ranks;
      if (verdict.ranks != 0) {
        // Relaxed: `failed` guards no data. It stops the other threads and blocks before their own
        // time-outs.
        atomically(own().failed).store(1, ::cuda::std::memory_order_relaxed);
        return verdict;
      }
      if (spins > kSpinsPerCheck) __nanosleep(20);
      if (spins % kSpinsPerCheck != 0) continue;
      if (spins == kSpinsPerCheck) start = Clock::now();
      verdict = judge(ranks, ::cuda::std::chrono::nanoseconds(Clock::now() - start).count());
    }
  }

  // A block-wide barrier that fails the call unless every thread's wait has succeeded. It also
  // makes what those threads acquired visible to the whole block.
  UNISONO_DEVICE bool conclude(const Wait& wait) {
    if (__syncthreads_or(wait.end != Wait::agrees) != 0) {
      report(wait);
      has_failed_ = true;
      return false;
    }
    if (headers_due_ && threadIdx.x == 0) own_packets().calls[blockIdx.x] = header_flag_;
    headers_due_ = false;
    return true;
  }

 private:
  UNISONO_DEVICE Workspace& own() const { return *group_.workspaces[group_.rank]; }
  UNISONO_DEVICE bool is_private() const { return call_.packets[0] != nullptr; }
  UNISONO_DEVICE bool has_peer() const { return threadIdx.x < group_.ranks; }

  UNISONO_DEVICE bool is_given_up() const {
    // Relaxed: `failed` guards no data.
    return atomically(own().failed).load(::cuda::std::memory_order_relaxed) != 0;
  }

  UNISONO_DEVICE HalfPacket* header_of(unsigned sender, unsigned receiver) const {
    return call_.packets[receiver]->headers[blockIdx.x][header_flag_ % 2][sender];
  }

  UNISONO_DEVICE Flag& flag_of(unsigned sender, unsigned receiver) const {
    return group_.workspaces[receiver]->flags[blockIdx.x][round_ % 2][sender];
  }

  UNISONO_DEVICE void send_headers(uint32_t flag) const {
    if (!is_private() || !has_peer()) return;
    const Pack header{
        static_cast<uint32_t>(group_.count), static_cast<uint32_t>(group_.count >> 32),
        static_cast<uint32_t>(call_.signature), static_cast<uint32_t>(call_.signature >> 32)};
    send_packet(header_of(group_.rank, threadIdx.x), 1, header, flag);
  }

  UNISONO_DEVICE void raise_flag() const {
    Flag& flag = flag_of(group_.rank, threadIdx.x);
    flag.count = group_.count;
    flag.signature = call_.signature;
    // Release: pairs with the acquire in await_flag().
    atomically(flag.round).store(round_, ::cuda::std::memory_order_release);
  }

  UNISONO_DEVICE Wait await_flag() const {
    Flag& flag = flag_of(threadIdx.x, group_.rank);
    const Wait wait = await([&] {
      const uint64_t round = atomically(flag.round).load(::cuda::std::memory_order_acquire);
      return round == round_ ? 0 : 1U << threadIdx.x;
    });
    return wait.end == Wait::agrees ? compare(flag.count, flag.signature) : wait;
  }

  UNISONO_DEVICE Wait await_header() const {
    Pack header;
    const Wait wait = await([&] {
      const HalfPacket* halves = header_of(threadIdx.x, group_.rank);
      const Pack low = load_half(halves[0]);
      return join_halves(low, load_half(halves[1]), header_flag_, header) ? 0 : 1U << threadIdx.x;
    });
    if (wait.end != Wait::agrees) return wait;
    return compare(header.x | (uint64_t{header.y} << 32), header.z | (uint64_t{header.w} << 32));
  }

  UNISONO_DEVICE Wait compare(uint64_t count, uint64_t signature) const {
    const bool same = count == group_.count && signature == call_.signature;
    return {same ? Wait::agrees : Wait::differs, 0, count, signature};
  }

  // Decides whether to stop waiting for the ranks in `absent`. A result with no ranks means to go
  // on.
  UNISONO_DEVICE Wait judge(uint32_t absent, int64_t waited_ns) const {
    Status& status = *group_.status;
    // Acquire: pairs with the host's store to `gone`, and so precedes await()'s last check of the
    // rank.
    const uint32_t lost = absent & atomically(status.gone).load(::cuda::std::memory_order_acquire);
    if (lost != 0) return {Wait::lost, lost};
    if (is_given_up() || atomically(status.abort).load(::cuda::std::memory_order_relaxed) != 0)
      return {Wait::given_up, absent};
    const bool late = waited_ns > 0 && static_cast<uint64_t>(waited_ns) >= group_.timeout_ns;
    return {Wait::late, late ? absent : 0};
  }

  // Returns a bit for each rank on which some thread's wait has ended with `end`.
  UNISONO_DEVICE uint32_t ranks_with(Wait::End end, const Wait& wait) const {
    uint32_t ranks = 0;
#pragma unroll 1
    for (unsigned rank = 0; rank < group_.ranks; ++rank) {
      if (__syncthreads_or(wait.end == end && ((wait.ranks >> rank) & 1) != 0) != 0)
        ranks |= 1U << rank;
    }
    return ranks;
  }

  UNISONO_DEVICE void report(const Wait& wait) const {
    const uint32_t lost = ranks_with(Wait::lost, wait);
    const uint32_t late = ranks_with(Wait::late, wait);
    const uint32_t unfinished = ranks_with(Wait::given_up, wait);
    // A block that only learnt of a failure elsewhere has nothing to report.
    if (unfinished != 0 && (lost | late) == 0) return;

    Report& report = group_.status->reports[blockIdx.x];
    if (has_peer()) report.seen[threadIdx.x] = {0, wait.count, wait.signature, 0};
    __syncthreads();
    if (threadIdx.x != 0) return;
    report.ranks = lost != 0 ? lost : late | unfinished;
    const Fault fault = lost != 0 ? Fault::peer_lost : late != 0 ? Fault::timeout : Fault::mismatch;
    // Release: pairs with the acquire in find_fault().
    atomically(report.fault).store(fault, ::cuda::std::memory_order_release);
    atomically(own().failed).store(1, ::cuda::std::memory_order_relaxed);
  }

  const Arguments& call_;
  const AllReduceArguments& group_;
  uint64_t round_;
  uint32_t header_flag_;
  bool headers_due_;
  bool has_failed_ = false;
};

// Makes the workspace this launch's, from its first block's start to its last block's end. If
// another launch has it, reports that and returns false.
UNISONO_DEVICE bool claim_workspace(const Arguments& call) {
  Workspace& own = *call.group.workspaces[call.group.rank];
  uint32_t holder = 0;
  const bool overlaps = threadIdx.x == 0 &&
                        !atomically(own.holder).compare_exchange_strong(holder, call.claim) &&
                        holder != call.claim;
  if (overlaps) {
    atomically(call.group.status->reports[blockIdx.x].fault).store(Fault::overlap);
    atomically(own.failed).store(1);
  }
  return __syncthreads_or(overlaps) == 0;
}

UNISONO_DEVICE void release_workspace(const Arguments& call) {
  Workspace& own = *call.group.workspaces[call.group.rank];
  __syncthreads();
  if (threadIdx.x != 0 || atomically(own.ended_blocks).fetch_add(1) + 1 != gridDim.x) return;
  atomically(own.ended_blocks).store(0);
  atomically(own.holder).store(0);
}

}  // namespace unisono::cuda::kernels
