// What the host and our own kernels share, beyond the public layout of
// <unisono/cuda_arguments.hpp>. No caller's kernel sees any of this, so it may change in any
// release.
#pragma once

#include <cstdint>

#include <unisono/cuda_arguments.hpp>

// NOLINTBEGIN(modernize-avoid-c-arrays): std::array has no device methods
namespace unisono::cuda::kernels {

// Kernels move data in packs of this size.
inline constexpr unsigned kPackBytes = 16;

// One pack, as four 8-byte words that each hold 4 bytes of it and a 32-bit flag. A GPU never splits
// such a word, so a reader who sees the flag has the data, and no fence is needed.
struct alignas(16) HalfPacket {
  std::uint64_t words[2];
};

// How many packs one block can send to each peer as packets. The halves of packet i are entries i
// and i + kPacketsPerSlot of a slot, so that a warp's stores are contiguous.
inline constexpr unsigned kPacketsPerSlot = 256;

// The private part of a rank's workspace. It starts as zeros. Both arrays are indexed by block, by
// the parity of a counter below, and by sender.
struct alignas(256) PacketArea {
  HalfPacket headers[max_blocks][2][max_ranks][2];  // each call's count and signature
  HalfPacket slots[max_blocks][2][max_ranks][2 * kPacketsPerSlot];
  std::uint32_t calls[max_blocks];         // of any kernel: the flag of a header
  std::uint32_t packet_calls[max_blocks];  // of the packet kernel: the flag of its data
};

// A caller's memory.
struct Span {
  unsigned char* data;
  std::uint64_t bytes;
  std::uint64_t whole_packs;  // that one instruction can move: none if `data` is misaligned
};

// The one parameter of each of our kernels.
struct Arguments {
  AllReduceArguments group;  // its `in` and `out` are unused
  std::uint64_t signature;   // as in Flag
  std::uint64_t bytes;       // of the longest span
  bool reduces;              // if not, it gathers

  // in[r] goes to rank r. A reduction fills out[0], and a gather fills out[r] from rank r.
  // For the direct kernel, in[r] and out[r] lie in the memory of rank r: see there.
  Span in[max_ranks];
  Span out[max_ranks];

  PacketArea* packets[max_ranks];  // null on a caller's workspaces, which have none
};

}  // namespace unisono::cuda::kernels
// NOLINTEND(modernize-avoid-c-arrays)
