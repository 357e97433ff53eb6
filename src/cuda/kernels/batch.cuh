// Moving data in batches. A thread issues eight 16-byte loads before it uses any of them, since
// bandwidth between GPUs comes from the bytes in flight.
#pragma once

#include <cstdint>

#include "cuda/kernels/arguments.hpp"

#define UNISONO_DEVICE __device__ __forceinline__

namespace unisono::cuda::kernels {

using Pack = uint4;

template <class T>
UNISONO_DEVICE T least(T a, T b) {
  return a < b ? a : b;
}

// A range of a Span's packs, which may reach past its end: loads there give zeros, and stores are
// dropped. A misaligned span goes byte by byte, and so does a last pack that is short.
struct Window {
  UNISONO_DEVICE bool has(unsigned i) const { return i < packs && offset(i) < span.bytes; }
  UNISONO_DEVICE bool is_whole(unsigned i) const {
    return i < packs && first + i < span.whole_packs;
  }

  UNISONO_DEVICE Pack load_whole(unsigned i) const { return *reinterpret_cast<Pack*>(address(i)); }

  UNISONO_DEVICE Pack load_bytes(unsigned i) const {
    Pack pack{};
#pragma unroll 1
    for (unsigned left = length(i); left > 0; --left) {
      pack = {(pack.x << 8) | address(i)[left - 1], __funnelshift_l(pack.x, pack.y, 8),
              __funnelshift_l(pack.y, pack.z, 8), __funnelshift_l(pack.z, pack.w, 8)};
    }
    return pack;
  }

  UNISONO_DEVICE void store(unsigned i, Pack pack) const {
    if (is_whole(i)) {
      *reinterpret_cast<Pack*>(address(i)) = pack;
      return;
    }
#pragma unroll 1
    for (unsigned at = 0; at < length(i); ++at) {
      address(i)[at] = static_cast<unsigned char>(pack.x);
      pack = {__funnelshift_r(pack.x, pack.y, 8), __funnelshift_r(pack.y, pack.z, 8),
              __funnelshift_r(pack.z, pack.w, 8), pack.w >> 8};
    }
  }

  UNISONO_DEVICE uint64_t offset(unsigned i) const { return (first + i) * kPackBytes; }
  UNISONO_DEVICE unsigned length(unsigned i) const {
    return has(i) ? least<uint64_t>(kPackBytes, span.bytes - offset(i)) : 0;
  }
  UNISONO_DEVICE unsigned char* address(unsigned i) const {
    __builtin_assume(__isGlobal(span.data));
    return span.data + offset(i);
  }

  const Span& span;
  uint64_t first;
  unsigned packs;
};

// A range of a stage (a staging buffer in a workspace). It has the interface of a Window, but is
// always aligned and long enough.
struct Slot {
  UNISONO_DEVICE explicit Slot(Pack* first) : packs(first) { __builtin_assume(__isGlobal(packs)); }

  UNISONO_DEVICE bool has(unsigned /*i*/) const { return true; }
  UNISONO_DEVICE bool is_whole(unsigned /*i*/) const { return true; }
  UNISONO_DEVICE Pack load_whole(unsigned i) const { return packs[i]; }
  UNISONO_DEVICE Pack load_bytes(unsigned i) const { return packs[i]; }
  UNISONO_DEVICE void store(unsigned i, Pack pack) const { packs[i] = pack; }

  Pack* packs;
};

// What one thread holds at a time, in registers: rows of one pack from each source. A row's width
// is a power of two, so there are 8 rows of one source, 4 of two, 2 of three or four, or 1 of more.
struct Batch {
  static constexpr unsigned kPacks = max_ranks;

  UNISONO_DEVICE Batch(unsigned source_count, unsigned first_index, unsigned end_index)
      : sources(source_count),
        log_width(32 - __clz(source_count - 1)),
        first(first_index),
        end(end_index) {}

  UNISONO_DEVICE unsigned rows() const { return kPacks >> log_width; }
  UNISONO_DEVICE unsigned source_of(unsigned k) const { return k & ((1U << log_width) - 1); }
  UNISONO_DEVICE unsigned index_of(unsigned k) const {
    return first + ((k >> log_width) * blockDim.x);
  }
  UNISONO_DEVICE bool covers(unsigned k) const {
    return source_of(k) < sources && index_of(k) < end;
  }

  // Calls `body(pack, source, index)` for each pack that the batch covers.
  template <class Body>
  UNISONO_DEVICE void for_each(const Body& body) {
#pragma unroll
    for (unsigned k = 0; k < kPacks; ++k) {
      if (covers(k)) body(packs[k], source_of(k), index_of(k));
    }
  }

  // `from(source)` gives a Window or a Slot.
  template <class From>
  UNISONO_DEVICE void load(const From& from) {
    bool ragged = false;
    for_each([&](Pack& pack, unsigned source, unsigned i) {
      const auto window = from(source);
      ragged |= !window.is_whole(i);
      if (window.is_whole(i)) pack = window.load_whole(i);
    });
    // Partial packs get a second loop, so that nothing comes between the loads of the first.
    if (!ragged) return;
    for_each([&](Pack& pack, unsigned source, unsigned i) {
      if (!from(source).is_whole(i)) pack = from(source).load_bytes(i);
    });
  }

  // Call this between loading and unpacking. Without it, the compiler unpacks each pack right after
  // its load, which stalls for the data and delays the next load.
  UNISONO_DEVICE void pin() {
#pragma unroll
    for (Pack& pack : packs)
      asm volatile("" : "+r"(pack.x), "+r"(pack.y), "+r"(pack.z), "+r"(pack.w));
  }

  unsigned sources;
  unsigned log_width;
  unsigned first;
  unsigned end;
  Pack packs[kPacks] = {};  // NOLINT(modernize-avoid-c-arrays)
};

// The block's threads load the first `packs` packs of each source, and call `body` on each Batch.
template <class From, class Body>
UNISONO_DEVICE void for_each_batch(unsigned packs, unsigned sources, const From& from,
                                   const Body& body) {
#pragma unroll 1
  for (unsigned first = threadIdx.x; first < packs;) {
    Batch batch(sources, first, packs);
    batch.load(from);
    body(batch);
    first += batch.rows() * blockDim.x;
  }
}

// Copies from(r) to to(r), for each r below `ranks`.
template <class From, class To>
UNISONO_DEVICE void copy(unsigned packs, unsigned ranks, const From& from, const To& to) {
  for_each_batch(packs, ranks, from, [&](Batch& batch) {
    batch.for_each([&](Pack pack, unsigned rank, unsigned i) {
      if (from(rank).has(i)) to(rank).store(i, pack);
    });
  });
}

}  // namespace unisono::cuda::kernels
