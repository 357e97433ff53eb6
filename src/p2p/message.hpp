// What sends and receives put in shared memory or on the network. Zero bytes are a valid state of
// each type here. Raise kProtocolVersion with any change.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "os/cpu.hpp"

namespace unisono::internal {

// The start of each cell in a ring. An eager message's data follows it.
struct Envelope {
  enum class Kind : uint8_t { eager, offer, grant, refusal };

  Kind kind;
  uint8_t dtype;
  uint8_t fifo;  // of a grant
  int32_t tag;
  uint64_t count;
  uint64_t id;  // of an offer, and of the answer to it
};

struct Cell {
  std::atomic<uint64_t> stamp;  // 1 more than the number of envelopes before it in this ring
  Envelope envelope;
};

// A pipe for one large message. Its receiver lends it to the sender.
struct Fifo {
  static constexpr size_t kSlots = 4;
  static constexpr size_t kSlotBytes = 32 << 10;

  alignas(kApart) std::atomic<uint64_t> slots_written;
  alignas(kApart) std::atomic<uint64_t> slots_read;
  alignas(kApart) std::array<std::array<std::byte, kSlotBytes>, kSlots> slots;
};

inline constexpr size_t kFifos = 4;
inline constexpr size_t kRingCells = 16;

}  // namespace unisono::internal
