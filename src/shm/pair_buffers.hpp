// Staging buffers for data that has one reader.
//
// A core rewrites a cache line several times faster if it was the last to read that line. So each
// pair of ranks has two buffers, and each rank of the pair holds one. Both ranks fill the buffer
// that they hold, meet, read the other buffer, and from then on hold the one that they have read. A
// rank writes only to a buffer that it holds, so the scheme needs no double buffering, and is safe
// whatever other rounds come in between.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>

#include "os/cpu.hpp"
#include "shm/segment.hpp"

namespace unisono::internal {

class PairBuffers {
 public:
  explicit PairBuffers(const Segment& segment)
      : first_(segment.pair_buffers(0)),
        stride_(segment.area_bytes()),
        bytes_(segment.stage_bytes() / std::max(segment.size() - 1, 1) / kLinePair * kLinePair) {}

  // The size of one buffer.
  size_t bytes() const { return bytes_; }

  // The buffer that `holder` fills for `reader`, another rank. Before the first swap(), it lies in
  // the holder's area of the segment.
  std::byte* of(int holder, int reader) const {
    const int home = swapped_ ? reader : holder;
    const int other = swapped_ ? holder : reader;
    return first_ + (home * stride_) + ((other > home ? other - 1 : other) * bytes_);
  }

  // Exchanges the two buffers of every pair. All ranks call this after the same meeting, each once
  // it has finished reading.
  void swap() { swapped_ = !swapped_; }

  // A performance hint: the rank that has just sent this rank a large block and received nothing.
  std::optional<int> last_sender;

 private:
  std::byte* first_;
  size_t stride_;
  size_t bytes_;
  bool swapped_ = false;
};

}  // namespace unisono::internal
