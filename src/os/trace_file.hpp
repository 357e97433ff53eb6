// The file in which a process records its calls under UNISONO_TRACE. It is a ring of records,
// mapped into memory, so it is bounded, and complete however the process ends.
//
// Users keep these files. A change to the layout needs a new version, and `unisono trace` must go
// on reading the old ones.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>

namespace unisono::internal {

inline constexpr std::string_view kTraceSuffix = ".unisono-trace";
inline constexpr std::array<char, 8> kTraceMagic{'U', 'N', 'I', 'T', 'R', 'A', 'C', 'E'};
inline constexpr uint32_t kTraceVersion = 1;

// Numbers are little-endian. Texts are cut to their fields, and padded with zeros.
struct TraceHeader {
  std::array<char, 8> magic;
  uint32_t version;
  int32_t pid;
  std::atomic<uint64_t> records;  // how many have ever been begun
  std::array<char, 40> host;
};
static_assert(sizeof(TraceHeader) == 64);

struct TraceRecord {
  enum Flags : uint32_t { kFailed = 1, kTransfer = 2, kOnStream = 4 };

  // Counts the process's records from 1. It is 0 while the record is being written.
  std::atomic<uint64_t> serial;
  int64_t arrival;           // nanoseconds since 1970
  std::atomic<int64_t> end;  // 0 if the call has not ended
  uint64_t bytes;
  uint64_t sequence;  // of a collective
  uint64_t group_id;
  int32_t job_rank;
  int32_t peer;  // the job rank at the other end of a single transfer, or -1
  std::atomic<uint32_t> flags;
  std::atomic<uint32_t> algorithm;  // an Algorithm
  std::array<char, 16> call;
  std::array<char, 48> group;
  std::array<char, 128> label;
};
static_assert(sizeof(TraceRecord) == 256);

// The header is followed by this many records.
inline constexpr size_t kTraceRecords = 32768;

}  // namespace unisono::internal
