// Reduction arithmetic on packs. It combines the ranks in the same tree order as the CPU backends,
// and so gives the same bits.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstring>
#include <type_traits>

#include <unisono/narrow_float.hpp>

#include "cuda/kernels/batch.cuh"

// NOLINTBEGIN(modernize-avoid-c-arrays,modernize-loop-convert): loops must unroll into registers
namespace unisono::cuda::kernels {

template <class To, class From>
UNISONO_DEVICE To reinterpret(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof(to));
  return to;
}

template <class T, unsigned kCount = kPackBytes / sizeof(T)>
struct Lanes {
  T at[kCount];
};

// Four booleans. Any byte but 0 is true, and becomes 1.
struct Booleans {
  uint32_t bytes;
};

UNISONO_DEVICE uint32_t normalise(uint32_t bytes) {
  constexpr uint32_t kLowBits = 0x7f7f7f7f;
  return ((((bytes & kLowBits) + kLowBits) | bytes) & ~kLowBits) >> 7;
}

// clang-format off
template <class T> UNISONO_DEVICE T widen(T value) { return value; }
UNISONO_DEVICE float widen(__half value) { return __half2float(value); }
UNISONO_DEVICE float widen(__nv_bfloat16 value) { return __bfloat162float(value); }
UNISONO_DEVICE float widen(f8e4m3fn value) { return value; }
UNISONO_DEVICE float widen(f8e5m2 value) { return value; }
UNISONO_DEVICE Booleans widen(Booleans value) { return {normalise(value.bytes)}; }

template <class T> UNISONO_DEVICE void narrow(T value, T& to) { to = value; }
UNISONO_DEVICE void narrow(float value, __half& to) { to = __float2half_rn(value); }
UNISONO_DEVICE void narrow(float value, __nv_bfloat16& to) { to = __float2bfloat16_rn(value); }
UNISONO_DEVICE void narrow(float value, f8e4m3fn& to) { to = f8e4m3fn(value); }
UNISONO_DEVICE void narrow(float value, f8e5m2& to) { to = f8e5m2(value); }
// clang-format on

// As on the CPU, min and max merge unordered or equal floats bit by bit. That propagates a NaN, and
// orders -0 below +0.
template <class T>
UNISONO_DEVICE T combine(Op op, T a, T b) {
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
    if (op == Op::sum) return a + b;
    if (op == Op::prod) return a * b;
    const T merged = reinterpret<T>((op == Op::max) & (a == b) ? x & y : x | y);
    const T chosen = (a < b) == (op == Op::min) ? a : b;
    return (a < b) | (b < a) ? chosen : merged;
  }
}

// Entry k / 2 is the result of the row that starts with pack k of a Batch.
using Results = Lanes<Pack, Batch::kPacks / 2>;

// Reduces each row of the batch. One tree over all eight packs serves any width:
// it leaves out each node whose right half lies past the last source of a row. Only the first
// kLanes of each pack are reduced.
template <class T, unsigned kLanes = kPackBytes / sizeof(T)>
UNISONO_DEVICE Results reduce_rows(Op op, Batch batch) {
  if (kLanes > 1) batch.pin();
  using Wide = decltype(widen(T()));
  const auto for_each_lane = [](const auto& body) {
#pragma unroll
    for (unsigned lane = 0; lane < kLanes; ++lane) body(lane);
  };
  const auto widen_pack = [&](unsigned k) {
    const auto lanes = reinterpret<Lanes<T>>(batch.packs[k]);
    Lanes<Wide, kLanes> wide;
    for_each_lane([&](unsigned i) { wide.at[i] = widen(lanes.at[i]); });
    return wide;
  };

  Lanes<Wide, kLanes> nodes[Batch::kPacks / 2];
  const auto add_node = [&](unsigned k, unsigned half) {
    auto& left = nodes[k / 2];
    if (half == 1) left = widen_pack(k);
    if (batch.source_of(k) + half >= batch.sources) return;
    const auto right = half == 1 ? widen_pack(k + 1) : nodes[(k + half) / 2];
    const auto apply = [&](Op known) {
      for_each_lane([&](unsigned i) { left.at[i] = combine(known, left.at[i], right.at[i]); });
    };
    // The op is tested once for a pack, not for each lane.
    if (op == Op::sum || op == Op::avg) return apply(Op::sum);
    if (op == Op::prod) return apply(Op::prod);
    apply(op == Op::min ? Op::min : Op::max);
  };
#pragma unroll
  for (unsigned half = 1; half < Batch::kPacks; half *= 2) {
#pragma unroll
    for (unsigned k = 0; k < Batch::kPacks; k += 2 * half) add_node(k, half);
  }

  Results results{};
#pragma unroll
  for (unsigned k = 0; k < Batch::kPacks; k += 2) {
    if (batch.source_of(k) != 0) continue;
    auto& wide = nodes[k / 2];
    if constexpr (std::is_floating_point_v<Wide>) {
      if (op == Op::avg)
        for_each_lane([&](unsigned i) { wide.at[i] /= static_cast<Wide>(batch.sources); });
    }
    Lanes<T> lanes{};
    for_each_lane([&](unsigned i) { narrow(wide.at[i], lanes.at[i]); });
    results.at[k / 2] = reinterpret<Pack>(lanes);
  }
  return results;
}

// Shifts `pack` down by a byte, and the lowest of `next` in at the top.
UNISONO_DEVICE Pack shift_in(Pack pack, uint32_t next) {
  return {__funnelshift_r(pack.x, pack.y, 8), __funnelshift_r(pack.y, pack.z, 8),
          __funnelshift_r(pack.z, pack.w, 8), __funnelshift_r(pack.w, next, 8)};
}

// Unrolled, the 16 lanes of f8 would not fit in the registers, and would double the code. So this
// takes the first lane of each pack, and shifts its result in behind the others.
template <class T>
UNISONO_DEVICE Results reduce_rows_by_lanes(Op op, Batch batch) {
#pragma unroll 1
  for (unsigned lane = 0; lane < kPackBytes; ++lane) {
    const Results first = reduce_rows<T, 1>(op, batch);
#pragma unroll
    for (unsigned k = 0; k < Batch::kPacks; ++k)
      batch.packs[k] = shift_in(batch.packs[k], first.at[k / 2].x);
  }
  return {{batch.packs[0], batch.packs[2], batch.packs[4], batch.packs[6]}};
}

// The batch must have two sources or more. Only this step depends on the data type, so one kernel
// serves all types.
UNISONO_DEVICE Results reduce_rows(DType dtype, Op op, const Batch& batch) {
  if (dtype == DType::f32) return reduce_rows<float>(op, batch);
  if (dtype == DType::bf16) return reduce_rows<__nv_bfloat16>(op, batch);
  if (dtype == DType::f16) return reduce_rows<__half>(op, batch);
  if (dtype == DType::f64) return reduce_rows<double>(op, batch);
  if (dtype == DType::f8e4m3fn) return reduce_rows_by_lanes<f8e4m3fn>(op, batch);
  if (dtype == DType::f8e5m2) return reduce_rows_by_lanes<f8e5m2>(op, batch);
  if (dtype == DType::i32) return reduce_rows<int32_t>(op, batch);
  if (dtype == DType::i64) return reduce_rows<int64_t>(op, batch);
  return reduce_rows<Booleans>(op, batch);
}

// Reduces the batch, and stores the results in to(r) for each r below `targets`.
template <class To>
UNISONO_DEVICE void reduce_into(const AllReduceArguments& group, const Batch& batch,
                                unsigned targets, const To& to) {
  const Results results = reduce_rows(group.dtype, group.op, batch);
#pragma unroll 1
  for (unsigned target = 0; target < targets; ++target) {
    const auto window = to(target);
#pragma unroll
    for (unsigned k = 0; k < Batch::kPacks; k += 2) {
      if (batch.source_of(k) == 0 && batch.index_of(k) < batch.end)
        window.store(batch.index_of(k), results.at[k / 2]);
    }
  }
}

// Reduces from(r) over all ranks r, into to(r) for each r below `targets`.
template <class From, class To>
UNISONO_DEVICE void reduce(const AllReduceArguments& group, unsigned packs, const From& from,
                           unsigned targets, const To& to) {
  for_each_batch(packs, group.ranks, from,
                 [&](Batch& batch) { reduce_into(group, batch, targets, to); });
}

}  // namespace unisono::cuda::kernels
// NOLINTEND(modernize-avoid-c-arrays,modernize-loop-convert)
