// Sends and receives packets: packs that carry their own flags. See HalfPacket in arguments.hpp.
#pragma once

#include "cuda/kernels/batch.cuh"

namespace unisono::cuda::kernels {

// The stores and loads in this file are relaxed: each word's flag covers only that word's data.
UNISONO_DEVICE void store_half(HalfPacket& to, uint32_t a, uint32_t b, uint32_t flag) {
  const uint64_t high = uint64_t{flag} << 32;
  asm volatile("st.relaxed.sys.global.v2.b64 [%0], {%1, %2};"
               :
               : "l"(__cvta_generic_to_global(&to)), "l"(high | a), "l"(high | b)
               : "memory");
}

// The second half lies `stride` entries after the first.
UNISONO_DEVICE void send_packet(HalfPacket* to, unsigned stride, Pack pack, uint32_t flag) {
  store_half(to[0], pack.x, pack.y, flag);
  store_half(to[stride], pack.z, pack.w, flag);
}

// A slot of packets, as a Window to store to.
struct PacketSlot {
  UNISONO_DEVICE void store(unsigned i, Pack pack) const {
    send_packet(halves + i, kPacketsPerSlot, pack, flag);
  }

  HalfPacket* halves;
  uint32_t flag;
};

// Returns the data in x and z, and the flags in y and w.
UNISONO_DEVICE Pack load_half(const HalfPacket& from) {
  uint64_t first = 0;
  uint64_t second = 0;
  asm volatile("ld.relaxed.sys.global.v2.b64 {%0, %1}, [%2];"
               : "=l"(first), "=l"(second)
               : "l"(__cvta_generic_to_global(&from))
               : "memory");
  return {static_cast<uint32_t>(first), static_cast<uint32_t>(first >> 32),
          static_cast<uint32_t>(second), static_cast<uint32_t>(second >> 32)};
}

// Fills `pack` from two loaded halves, and returns whether all four words had the expected flag.
UNISONO_DEVICE bool join_halves(Pack low, Pack high, uint32_t flag, Pack& pack) {
  pack = {low.x, low.z, high.x, high.z};
  return ((low.y ^ flag) | (low.w ^ flag) | (high.y ^ flag) | (high.w ^ flag)) == 0;
}

// Tries once to fill the batch from the slots `from(source)`. Returns a bit for each source whose
// packets have not all arrived.
template <class From>
UNISONO_DEVICE uint32_t receive_packets(Batch& batch, const From& from, uint32_t flag) {
  Batch low(batch.sources, batch.first, batch.end);
  Batch high = low;
  low.for_each([&](Pack& half, unsigned source, unsigned i) { half = load_half(from(source)[i]); });
  high.for_each([&](Pack& half, unsigned source, unsigned i) {
    half = load_half(from(source)[i + kPacketsPerSlot]);
  });
  low.pin();
  high.pin();
  uint32_t absent = 0;
#pragma unroll
  for (unsigned k = 0; k < Batch::kPacks; ++k) {
    if (!join_halves(low.packs[k], high.packs[k], flag, batch.packs[k]) && batch.covers(k))
      absent |= 1U << batch.source_of(k);
  }
  return absent;
}

}  // namespace unisono::cuda::kernels
