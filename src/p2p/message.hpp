// The structures that sends and receives put in shared memory or on the network. All-zero bytes are
// a valid state of each. Raise kProtocolVersion with any change to this file.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "os/cpu.hpp"

namespace unisono::internal {

// The header of a message in a ring. An eager message's data follows the envelope.
struct Envelope {
  enum class Kind : uint8_t { eager, offer, grant };

  Kind kind;
  uint8_t fifo;  // in a grant: the FIFO to write to
  uint16_t dtype;
  int32_t tag;
  uint64_t count;
  uint64_t id;  // pairs an offer with its grant
};

struct Cell {
  std::atomic<uint64_t> stamp;  // set last, to the envelope's number in the ring, counted from 1
  Envelope envelope;
};

// A pipeline for the data of one large message. The receiver owns the FIFO, and grants it to one
// sender at a time.
struct Fifo {
  static constexpr size_t kSlots = 4;
  static constexpr size_t kSlotBytes = 32 << 10;

  // The buffer is divided anew for each message, into slots of a power of two up to kSlotBytes.
  std::byte* slot(uint64_t number, size_t slot_bytes) {
    return &buffer[number * slot_bytes % buffer.size()];
  }

  alignas(kLinePair) std::atomic<uint64_t> slots_written;
  alignas(kLinePair) std::atomic<uint64_t> slots_read;
  alignas(kLinePair) std::array<std::byte, kSlots * kSlotBytes> buffer;
};

inline constexpr size_t kFifos = 4;
inline constexpr size_t kRingCells = 16;

}  // namespace unisono::internal
