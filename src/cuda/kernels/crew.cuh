// The blocks with one index, across the ranks. They go through rounds as the CPU's Team does, and
// share nothing with the blocks of other indices.
//
// In a round, a block writes to its peers' stages, raises its flag in their workspaces, and waits
// for theirs in its own. Rounds alternate between two stages and two sets of flags: nobody starts
// round r + 2 before all have raised their flags for r + 1, and so are done with r.
//
// Data is pushed, never pulled, so once a rank's call has succeeded, no peer touches its memory.
// Rounds are counted in device memory, so a replayed graph goes on from where the last call ended.
#pragma once

#include <cuda/atomic>
#include <cuda/std/chrono>

#include "cuda/kernels/pack.cuh"

namespace unisono::cuda::kernels {

template <class T>
__device__ __forceinline__ ::cuda::atomic_ref<T, ::cuda::thread_scope_system> atomically(T& value) {
  return ::cuda::atomic_ref<T, ::cuda::thread_scope_system>(value);
}

// Every thread of the block makes the same calls.
class Crew {
 public:
  __device__ Crew(const AllReduceArguments& arguments, unsigned strategy)
      : arguments_(arguments),
        own_(*arguments.workspaces[arguments.rank]),
        signature_(static_cast<unsigned>(arguments.dtype) |
                   (static_cast<unsigned>(arguments.op) << 8) | (strategy << 16) |
                   (gridDim.x << 24)),
        round_(own_.rounds[blockIdx.x] + 1) {}

  // Whether an earlier call has failed. The rounds are then out of step, and nothing may be
  // written.
  __device__ bool has_failed() const { return __syncthreads_or(is_given_up()) != 0; }

  __device__ unsigned stage_packs() const { return arguments_.stage_bytes / kPackBytes; }

  // Where our stage for the coming round starts, among the stages of all blocks.
  __device__ uint64_t stage_offset() const {
    return ((blockIdx.x * uint64_t{2}) + (round_ % 2)) * stage_packs();
  }

  // The stage of `rank` for the coming round. Ours may be read from its meeting until the next.
  __device__ Pack* stage(unsigned rank) const {
    return reinterpret_cast<Pack*>(arguments_.workspaces[rank] + 1) + stage_offset();
  }

  // Ends the round. False if the call has failed, and the kernel must end.
  __device__ bool meet() {
    const unsigned peer = threadIdx.x;
    __syncthreads();  // the whole block's writes come before the flags
    if (peer < arguments_.ranks) raise_flag(peer);
    const Outcome outcome = peer < arguments_.ranks ? await_flag(peer) : Outcome::agrees;
    // This barrier also passes on what those threads acquired.
    if (__syncthreads_or(outcome != Outcome::agrees) != 0) {
      give_up(outcome);
      return false;
    }
    if (threadIdx.x == 0) own_.rounds[blockIdx.x] = round_;
    ++round_;
    return true;
  }

 private:
  enum class Outcome { agrees, differs, late, lost, given_up };

  __device__ Flag& flag_from(unsigned peer) const {
    return own_.flags[blockIdx.x][round_ % 2][peer];
  }

  __device__ bool has_arrived(unsigned peer) const {
    // Acquire: pairs with the release in raise_flag().
    return atomically(flag_from(peer).round).load(::cuda::std::memory_order_acquire) == round_;
  }

  __device__ bool is_given_up() const {
    // Relaxed: it guards no data.
    return atomically(own_.failed).load(::cuda::std::memory_order_relaxed) != 0;
  }

  __device__ void raise_flag(unsigned peer) const {
    Flag& flag = arguments_.workspaces[peer]->flags[blockIdx.x][round_ % 2][arguments_.rank];
    flag.count = arguments_.count;
    flag.signature = signature_;
    atomically(flag.round).store(round_, ::cuda::std::memory_order_release);
  }

  __device__ Outcome await_flag(unsigned peer) const {
    // On a GPU this clock is the global timer. The status is across the bus, so we look seldom.
    using Clock = ::cuda::std::chrono::system_clock;
    constexpr unsigned kSpinsPerLook = 128;
    const auto start = Clock::now();
    for (unsigned spins = 1; !has_arrived(peer); ++spins) {
      __nanosleep(20);
      if (spins % kSpinsPerLook != 0) continue;
      Status& status = *arguments_.status;
      const auto waited = ::cuda::std::chrono::nanoseconds(Clock::now() - start).count();
      // Acquire: a rank raises its flag before it goes, and we look for that flag again below.
      const bool lost =
          ((atomically(status.gone).load(::cuda::std::memory_order_acquire) >> peer) & 1) != 0;
      const bool aborted =
          is_given_up() || atomically(status.abort).load(::cuda::std::memory_order_relaxed) != 0;
      const bool late = waited > 0 && static_cast<uint64_t>(waited) >= arguments_.timeout_ns;
      if (!(lost || aborted || late) || has_arrived(peer)) continue;
      // The other threads and blocks need not wait out their own time.
      atomically(own_.failed).store(1, ::cuda::std::memory_order_relaxed);
      return lost ? Outcome::lost : aborted ? Outcome::given_up : Outcome::late;
    }
    const Flag& flag = flag_from(peer);
    return flag.count == arguments_.count && flag.signature == signature_ ? Outcome::agrees
                                                                          : Outcome::differs;
  }

  // A bit for each peer whose thread has the outcome `wanted`.
  __device__ uint32_t ranks_with(Outcome wanted, Outcome own) const {
    uint32_t ranks = 0;
    for (unsigned peer = 0; peer < arguments_.ranks; ++peer) {
      if (__syncthreads_or(threadIdx.x == peer && own == wanted) != 0) ranks |= 1U << peer;
    }
    return ranks;
  }

  // A block that only heard of a failure has nothing to report.
  __device__ void give_up(Outcome outcome) const {
    const uint32_t lost = ranks_with(Outcome::lost, outcome);
    const uint32_t late = ranks_with(Outcome::late, outcome);
    const uint32_t unfinished = ranks_with(Outcome::given_up, outcome);
    if (threadIdx.x != 0 || (unfinished != 0 && (lost | late) == 0)) return;

    Report& report = arguments_.status->reports[blockIdx.x];
    report.ranks = lost != 0 ? lost : late | unfinished;
    for (unsigned peer = 0; report.ranks == 0 && peer < arguments_.ranks; ++peer) {
      report.seen[peer].count = flag_from(peer).count;
      report.seen[peer].signature = flag_from(peer).signature;
    }
    const Fault fault = lost != 0 ? Fault::peer_lost : late != 0 ? Fault::timeout : Fault::mismatch;
    // Release: pairs with the acquire in find_fault().
    atomically(report.fault).store(fault, ::cuda::std::memory_order_release);
    atomically(own_.failed).store(1, ::cuda::std::memory_order_relaxed);
  }

  const AllReduceArguments& arguments_;
  Workspace& own_;
  uint64_t signature_;
  uint64_t round_;
};

}  // namespace unisono::cuda::kernels
