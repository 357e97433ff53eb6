// Sixteen bytes, the unit of every access, and the arithmetic on them.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <cstring>
#include <type_traits>

#include <unisono/cuda_arguments.hpp>

// NOLINTBEGIN(modernize-avoid-c-arrays,modernize-loop-convert): loops must unroll into registers
namespace unisono::cuda::kernels {

using Pack = uint4;
constexpr uint64_t kPackBytes = sizeof(Pack);

template <class To, class From>
__device__ __forceinline__ To reinterpret(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(to));
  return to;
}

// The caller's buffers, as packs. A misaligned buffer, and a last pack that is short, go byte by
// byte.
class Buffers {
 public:
  __device__ Buffers(const AllReduceArguments& arguments, uint64_t element_bytes)
      : in_(static_cast<const uint8_t*>(arguments.in)),
        out_(static_cast<uint8_t*>(arguments.out)),
        bytes_(arguments.count * element_bytes) {}

  __device__ uint64_t packs() const { return (bytes_ + kPackBytes - 1) / kPackBytes; }

  __device__ __forceinline__ Pack load(uint64_t index) const {
    const uint64_t at = index * kPackBytes;
    if (is_whole(in_, at)) return *reinterpret_cast<const Pack*>(in_ + at);
    uint32_t words[4] = {};
#pragma unroll
    for (unsigned i = 0; i < kPackBytes; ++i) {
      if (at + i < bytes_) words[i / 4] |= static_cast<uint32_t>(in_[at + i]) << (i % 4 * 8);
    }
    return {words[0], words[1], words[2], words[3]};
  }

  __device__ __forceinline__ void store(uint64_t index, Pack pack) const {
    const uint64_t at = index * kPackBytes;
    if (is_whole(out_, at)) {
      *reinterpret_cast<Pack*>(out_ + at) = pack;
      return;
    }
    const uint32_t words[4] = {pack.x, pack.y, pack.z, pack.w};
#pragma unroll
    for (unsigned i = 0; i < kPackBytes; ++i) {
      if (at + i < bytes_) out_[at + i] = static_cast<uint8_t>(words[i / 4] >> (i % 4 * 8));
    }
  }

 private:
  __device__ bool is_whole(const uint8_t* buffer, uint64_t at) const {
    return reinterpret_cast<uintptr_t>(buffer) % kPackBytes == 0 && at + kPackBytes <= bytes_;
  }

  const uint8_t* in_;
  uint8_t* out_;
  uint64_t bytes_;
};

// Four booleans. Any byte but 0 is true, and becomes 1.
struct Booleans {
  uint32_t bytes;
};

__device__ __forceinline__ uint32_t normalise(uint32_t bytes) {
  constexpr uint32_t kLowBits = 0x7f7f7f7f;
  return ((((bytes & kLowBits) + kLowBits) | bytes) & ~kLowBits) >> 7;
}

// clang-format off
template <class T> __device__ __forceinline__ T widen(T value) { return value; }
__device__ __forceinline__ float widen(__half value) { return __half2float(value); }
__device__ __forceinline__ float widen(__nv_bfloat16 value) { return __bfloat162float(value); }
__device__ __forceinline__ Booleans widen(Booleans value) { return {normalise(value.bytes)}; }

template <class T> __device__ __forceinline__ void narrow(T value, T& to) { to = value; }
__device__ __forceinline__ void narrow(float value, __half& to) { to = __float2half_rn(value); }
__device__ __forceinline__ void narrow(float value, __nv_bfloat16& to) { to = __float2bfloat16_rn(value); }
// clang-format on

// As on the CPU: unordered or equal floats are merged bit by bit, which keeps a NaN and orders
// zeros.
template <class T>
__device__ __forceinline__ T combine(Op op, T a, T b) {
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  const auto x = reinterpret<Bits>(a);
  const auto y = reinterpret<Bits>(b);
  if constexpr (std::is_same_v<T, Booleans>) {
    return {op == Op::sum || op == Op::max ? x | y : x & y};
  } else if constexpr (std::is_integral_v<T>) {
    if (op == Op::sum) return static_cast<T>(x + y);
    if (op == Op::prod) return static_cast<T>(x * y);
    return (a < b) == (op == Op::min) ? a : b;
  } else {
    if (op == Op::sum || op == Op::avg) return a + b;
    if (op == Op::prod) return a * b;
    if (a < b) return op == Op::min ? a : b;
    if (b < a) return op == Op::min ? b : a;
    return reinterpret<T>(op == Op::max && a == b ? x & y : x | y);
  }
}

template <class T>
struct Lanes {
  static constexpr unsigned kCount = kPackBytes / sizeof(T);
  T at[kCount];
};

// The pairwise tree over the kSpan ranks from kFirst, less those that do not exist.
template <class T, unsigned kFirst, unsigned kSpan>
__device__ __forceinline__ auto tree(Op op, unsigned ranks, const Pack (&packs)[max_ranks]) {
  using Wide = decltype(widen(T()));
  struct {
    Wide at[Lanes<T>::kCount];
  } result;
  if constexpr (kSpan == 1) {
    const auto lanes = reinterpret<Lanes<T>>(packs[kFirst]);
#pragma unroll
    for (unsigned i = 0; i < Lanes<T>::kCount; ++i) result.at[i] = widen(lanes.at[i]);
  } else {
    const auto left = tree<T, kFirst, kSpan / 2>(op, ranks, packs);
#pragma unroll
    for (unsigned i = 0; i < Lanes<T>::kCount; ++i) result.at[i] = left.at[i];
    if (kFirst + (kSpan / 2) < ranks) {
      const auto right = tree<T, kFirst + (kSpan / 2), kSpan / 2>(op, ranks, packs);
#pragma unroll
      for (unsigned i = 0; i < Lanes<T>::kCount; ++i)
        result.at[i] = combine(op, result.at[i], right.at[i]);
    }
  }
  return result;
}

// Reduces the pack at `first`, and those `stride` packs apart after it, one for each rank.
template <class T>
__device__ __forceinline__ Pack reduce(Op op, unsigned ranks, const Pack* first, uint64_t stride) {
  // All loads are issued before any is needed.
  Pack packs[max_ranks] = {};
#pragma unroll
  for (unsigned rank = 0; rank < max_ranks; ++rank) {
    if (rank < ranks) packs[rank] = first[rank * stride];
  }
  auto wide = tree<T, 0, max_ranks>(op, ranks, packs);
  Lanes<T> lanes;
#pragma unroll
  for (unsigned i = 0; i < Lanes<T>::kCount; ++i) {
    using Wide = decltype(widen(T()));
    if constexpr (std::is_floating_point_v<Wide>) {
      if (op == Op::avg) wide.at[i] /= static_cast<Wide>(ranks);
    }
    narrow(wide.at[i], lanes.at[i]);
  }
  return reinterpret<Pack>(lanes);
}

}  // namespace unisono::cuda::kernels
// NOLINTEND(modernize-avoid-c-arrays,modernize-loop-convert)
