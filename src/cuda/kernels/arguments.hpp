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

// Half of a packet. A packet carries one pack as four 8-byte words, each with 4 bytes of data and a
// 32-bit flag, like NCCL's LL protocol. A GPU never splits such a word, so a reader that sees the
// flag has the data, and no fence is needed.
struct alignas(16) HalfPacket {
  std::uint64_t words[2];
};

// How many packs one block can send to each peer as packets. The halves of packet i are entries i
// and i + kPacketsPerSlot of a slot, so that a warp's stores are contiguous.
inline constexpr unsigned kPacketsPerSlot = 384;

// The part of a rank's workspace that only the library's kernels use. It starts as zeros. `headers`
// and `slots` are indexed by block, by the parity of their counter below, and by sender.
struct alignas(256) PacketArea {
  HalfPacket headers[max_blocks][2][max_ranks][2];  // each call's count and signature
  HalfPacket slots[max_blocks][2][max_ranks][2 * kPacketsPerSlot];
  std::uint32_t calls[max_blocks];          // calls of any kernel: the header's flag
  std::uint32_t packet_rounds[max_blocks];  // rounds of packets: the data's flag
};

// A buffer of the caller's.
struct Span {
  unsigned char* data;
  std::uint64_t bytes;
  std::uint64_t whole_packs;  // full, aligned packs: 0 if `data` is misaligned
};

// The one parameter of each of our kernels.
struct Arguments {
  AllReduceArguments group;  // its `in` and `out` are unused
  std::uint64_t signature;   // as in Flag::signature
  std::uint64_t bytes;       // of the longest span
  bool reduces;              // false for an all-gather
  // Unless this is null, a kernel that has failed ends only once the word is set, so that its
  // output is not read meanwhile.
  std::uint32_t* release;
  // On a caller's workspaces, where nothing orders the launches: this one's own number. Otherwise
  // 0.
  std::uint32_t claim;

  // in[r] goes to rank r. A reduction fills out[0], and a gather fills out[r] from rank r. For the
  // direct kernel, in[r] and out[r] lie in the memory of rank r: see direct() in kernels.cu.
  Span in[max_ranks];
  Span out[max_ranks];

  PacketArea* packets[max_ranks];  // by rank; null when the caller supplies the workspaces
};

}  // namespace unisono::cuda::kernels
// NOLINTEND(modernize-avoid-c-arrays)
