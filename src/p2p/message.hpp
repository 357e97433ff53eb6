// The structures that sends and receives put in shared memory or on the network. All-zero bytes are
// a valid state of each. Raise kProtocolVersion with any change to this file.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "os/cpu.hpp"

namespace unisono::internal {

// The header of a message in a ring. An eager message's data follows the envelope.
struct Envelope {
  enum class Kind : uint8_t { eager, stream, offer, grant };

  Kind kind;
  uint8_t fifo;  // of a stream or a grant
  uint16_t dtype;
  int32_t tag;
  uint64_t count;
  uint64_t id;  // pairs an offer with its grant; for a stream, where it starts in its FIFO
};

struct Cell {
  std::atomic<uint64_t> stamp;  // set last, to the envelope's number in the ring, counted from 1
  Envelope envelope;
};

// A pipeline for the data of one large message, which starts at the buffer's start. A rank grants
// its first kFifos to one sender at a time, and the others carry streams from or to it.
struct Fifo {
  std::byte* buffer() { return reinterpret_cast<std::byte*>(this + 1); }

  // Totals of bytes.
  alignas(kLinePair) std::atomic<uint64_t> written;
  alignas(kLinePair) std::atomic<uint64_t> read;
  std::atomic<uint64_t> promised;  // by the streams so far. It is free once they have been read
};

inline constexpr size_t kFifos = 4;
inline constexpr size_t kStreamFifos = 4;
// Added to a FIFO's index if it is the sender's.
inline constexpr uint8_t kSendersFifo = 0x80;
inline constexpr size_t kRingCells = 16;

}  // namespace unisono::internal
