// The reduction and the memory copy that every host algorithm uses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>

#include <unisono/types.hpp>

namespace unisono::internal {

// Streaming stores bypass the cache. They pay only for data that would not stay cached anyway.
enum class Caching : bool { cached, streamed };

struct Destination {
  std::byte* data;
  Caching caching = Caching::cached;
};

constexpr DType accumulator_of(DType dtype) {
  return dtype >= DType::f8e4m3fn && dtype <= DType::bf16 ? DType::f32 : dtype;
}

// Reduces `count` elements of the sources, as a pairwise tree in source order, and writes the
// result to every destination. Pointers may have any alignment, and a destination may be one of the
// sources. `op` must be supported for `dtype`. All pointers are first moved on by `offset` bytes.
void reduce(DType dtype, Op op, std::span<const std::byte* const> sources,
            std::span<const Destination> destinations, size_t count, size_t offset = 0);

// With streaming stores, this must be followed by flush_streams().
void vector_copy(const std::byte* from, std::byte* to, size_t bytes, Caching caching);
// Orders earlier streaming stores before all later stores.
void flush_streams();

// The source and the destination must be disjoint or identical. If `from` is empty, the pointers
// may be null.
inline void copy(std::span<const std::byte> from, std::byte* to,
                 Caching caching = Caching::cached) {
  if (from.empty() || from.data() == to) return;
  // From this size memcpy uses `rep movsb`, which is very slow on some processors unless the source
  // and the destination have the same alignment.
  constexpr size_t kLongBytes = 2048;
  const bool is_skewed =
      (reinterpret_cast<uintptr_t>(from.data()) ^ reinterpret_cast<uintptr_t>(to)) % 64 != 0;
  if (caching == Caching::streamed || (from.size() >= kLongBytes && is_skewed)) {
    vector_copy(from.data(), to, from.size(), caching);
    if (caching == Caching::streamed) flush_streams();
  } else {
    std::memcpy(to, from.data(), from.size());
  }
}

// The instruction set that the kernels use on this machine.
std::string_view simd_target();

}  // namespace unisono::internal
