// The three all-reduce algorithms. Each block takes every gridDim.x-th chunk of the message.
#include "cuda/kernels/crew.cuh"
#include "cuda/kernels/multimem.cuh"

namespace unisono::cuda::kernels {

__device__ __forceinline__ uint64_t least(uint64_t a, uint64_t b) { return a < b ? a : b; }

// A range of packs.
struct Chunk {
  // The part that `owner` reduces.
  __device__ Chunk slice(unsigned owner, unsigned ranks) const {
    const unsigned each = (packs + ranks - 1) / ranks;
    const auto start = static_cast<unsigned>(least(uint64_t{owner} * each, packs));
    return {first + start, static_cast<unsigned>(least(each, packs - start))};
  }

  // Shares out the indices among the block's threads.
  template <class Body>
  __device__ __forceinline__ void for_each(const Body& body) const {
    for (unsigned i = threadIdx.x; i < packs; i += blockDim.x) body(i);
  }

  uint64_t first;
  unsigned packs;
};

// Calls `body` for this block's chunks while it returns true. There is always one, if only an empty
// one, so that even an empty call meets.
template <class Body>
__device__ __forceinline__ void for_each_chunk(uint64_t packs, unsigned longest, const Body& body) {
  const uint64_t step = least(longest, (packs + gridDim.x - 1) / gridDim.x);
  uint64_t first = least(blockIdx.x * step, packs);
  while (body(Chunk{first, static_cast<unsigned>(least(step, packs - first))})) {
    first += gridDim.x * step;
    if (first >= packs) return;
  }
}

// Each rank sends its input to all, and reduces everything. Slot r of a stage is written by rank r.
template <class T>
__device__ __forceinline__ void one_shot(const AllReduceArguments& call, Crew& crew,
                                         const Buffers& buffers) {
  const unsigned slot = crew.stage_packs() / call.ranks;
  for_each_chunk(buffers.packs(), slot, [&](Chunk chunk) {
    chunk.for_each([&](unsigned i) {
      const Pack pack = buffers.load(chunk.first + i);
      for (unsigned rank = 0; rank < call.ranks; ++rank)
        crew.stage(rank)[(call.rank * slot) + i] = pack;
    });
    const Pack* inputs = crew.stage(call.rank);
    if (!crew.meet()) return false;
    chunk.for_each([&](unsigned i) {
      buffers.store(chunk.first + i, reduce<T>(call.op, call.ranks, inputs + i, slot));
    });
    return true;
  });
}

// Each rank sends every owner its slice, reduces its own, and sends that to all.
template <class T>
__device__ __forceinline__ void two_shot(const AllReduceArguments& call, Crew& crew,
                                         const Buffers& buffers) {
  const unsigned slot = crew.stage_packs() / call.ranks;
  for_each_chunk(buffers.packs(), slot * call.ranks, [&](Chunk chunk) {
    for (unsigned step = 0; step < call.ranks; ++step) {
      const unsigned owner =
          (call.rank + step) % call.ranks;  // so that not all write to one at once
      const Chunk slice = chunk.slice(owner, call.ranks);
      Pack* theirs = crew.stage(owner) + (call.rank * slot);
      slice.for_each([&](unsigned i) { theirs[i] = buffers.load(slice.first + i); });
    }
    const Pack* inputs = crew.stage(call.rank);
    if (!crew.meet()) return false;

    chunk.slice(call.rank, call.ranks).for_each([&](unsigned i) {
      const Pack pack = reduce<T>(call.op, call.ranks, inputs + i, slot);
      for (unsigned rank = 0; rank < call.ranks; ++rank)
        crew.stage(rank)[(call.rank * slot) + i] = pack;
    });
    const Pack* results = crew.stage(call.rank);
    if (!crew.meet()) return false;

    for (unsigned owner = 0; owner < call.ranks; ++owner) {
      const Chunk slice = chunk.slice(owner, call.ranks);
      slice.for_each(
          [&](unsigned i) { buffers.store(slice.first + i, results[(owner * slot) + i]); });
    }
    return true;
  });
}

// Two-shot, with the switch doing the work: one load reduces all ranks' stages, and one store fills
// all. A rank reads its peers' stages only while they wait for it.
template <class T>
__device__ __forceinline__ void multimem(const AllReduceArguments& call, Crew& crew,
                                         const Buffers& buffers, DType dtype) {
  auto* const own = static_cast<Pack*>(call.bound_stages);
  auto* const all = static_cast<Pack*>(call.multicast_stages);
  const auto meet = [&] {
    fence_aliases();
    const bool met = crew.meet();
    fence_aliases();
    return met;
  };
  for_each_chunk(buffers.packs(), crew.stage_packs(), [&](Chunk chunk) {
    const uint64_t inputs = crew.stage_offset();
    chunk.for_each([&](unsigned i) {
      Pack pack = buffers.load(chunk.first + i);
      if constexpr (std::is_same_v<T, Booleans>) {
        pack = {normalise(pack.x), normalise(pack.y), normalise(pack.z), normalise(pack.w)};
      }
      own[inputs + i] = pack;
    });
    if (!meet()) return false;

    const uint64_t results = crew.stage_offset();
    const Chunk slice = Chunk{0, chunk.packs}.slice(call.rank, call.ranks);
    slice.for_each([&](unsigned i) {
      multimem_store(all + results + slice.first + i,
                     multimem_load_reduce(dtype, call.op, all + inputs + slice.first + i));
    });
    if (!meet()) return false;

    chunk.for_each([&](unsigned i) { buffers.store(chunk.first + i, own[results + i]); });
    return true;
  });
}

// kStrategy is a Strategy.
template <class T, DType kDType, unsigned kStrategy>
__device__ __forceinline__ void all_reduce(const AllReduceArguments& call) {
  Crew crew(call, kStrategy);
  if (crew.has_failed()) return;
  const Buffers buffers(call, kDType == DType::boolean ? 1 : sizeof(T));
  if constexpr (kStrategy == 0) one_shot<T>(call, crew, buffers);
  if constexpr (kStrategy == 1) two_shot<T>(call, crew, buffers);
  if constexpr (kStrategy == 2) multimem<T>(call, crew, buffers, kDType);
}

// The host finds them by these names: unisono_all_reduce_f32_0 is the one-shot kernel for f32.
// NOLINTBEGIN(bugprone-macro-parentheses)
#define UNISONO_KERNEL(T, DTYPE, STRATEGY)                                                       \
  extern "C" __global__ void __launch_bounds__(max_threads, 1)                                   \
      unisono_all_reduce_##DTYPE##_##STRATEGY(const __grid_constant__ AllReduceArguments call) { \
    all_reduce<T, DType::DTYPE, STRATEGY>(call);                                                 \
  }
#define UNISONO_KERNELS(T, DTYPE) \
  UNISONO_KERNEL(T, DTYPE, 0) UNISONO_KERNEL(T, DTYPE, 1) UNISONO_KERNEL(T, DTYPE, 2)
// NOLINTEND(bugprone-macro-parentheses)

UNISONO_KERNELS(Booleans, boolean)
UNISONO_KERNELS(int32_t, i32)
UNISONO_KERNELS(int64_t, i64)
UNISONO_KERNELS(__half, f16)
UNISONO_KERNELS(__nv_bfloat16, bf16)
UNISONO_KERNELS(float, f32)
UNISONO_KERNELS(double, f64)

}  // namespace unisono::cuda::kernels
