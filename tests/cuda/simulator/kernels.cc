// The real kernels, compiled for the host, with a twin of the multimem instructions.
#include <cuda_bf16.h>

#include <array>
#include <cuda/atomic>
#include <cuda/std/chrono>

#include "device.hpp"

// clang-format off
#include "cuda/kernels/all_reduce.cu"
#include "../custom_kernel.cu"
// clang-format on

// The custom kernel runs as one block, so its stream's thread can hold its shared memory.
thread_local uint4 custom_scratch[4096];  // NOLINT(modernize-avoid-c-arrays)

namespace unisono::cuda::kernels {

Pack multimem_load_reduce(DType dtype, Op op, const Pack* address) {
  std::array<void*, max_ranks> places{};
  std::array<Pack, max_ranks> packs{};
  const int count = simulator::resolve_multicast(address, places.data());
  for (int i = 0; i < count; ++i) packs.at(i) = *static_cast<Pack*>(places.at(i));
  if (dtype == DType::f16) return reduce<__half>(op, count, packs.data(), 1);
  if (dtype == DType::bf16) return reduce<__nv_bfloat16>(op, count, packs.data(), 1);
  if (dtype == DType::f32) return reduce<float>(op, count, packs.data(), 1);
  if (dtype == DType::f64) return reduce<double>(op, count, packs.data(), 1);
  if (dtype == DType::i32) return reduce<int32_t>(op, count, packs.data(), 1);
  if (dtype == DType::i64) return reduce<int64_t>(op, count, packs.data(), 1);
  // The instruction works on bits, and knows no booleans.
  auto bits = reinterpret<Lanes<Booleans>>(packs[0]);
  for (int i = 1; i < count; ++i) {
    const auto next = reinterpret<Lanes<Booleans>>(packs.at(i));
    for (int lane = 0; lane < 4; ++lane) bits.at[lane] = combine(op, bits.at[lane], next.at[lane]);
  }
  return reinterpret<Pack>(bits);
}

void multimem_store(Pack* address, Pack value) {
  std::array<void*, max_ranks> places{};
  const int count = simulator::resolve_multicast(address, places.data());
  for (int i = 0; i < count; ++i) *static_cast<Pack*>(places.at(i)) = value;
}

void fence_aliases() {}

}  // namespace unisono::cuda::kernels
