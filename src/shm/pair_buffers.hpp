// Staging for data that has one reader.
//
// A core rewrites a cache line several times faster if it was the last to read it. So each pair of
// ranks has two pair_buffers, and each of the two holds one. Both fill theirs, meet, read the
// other's, and keep the tray that they have read. A rank writes only to a tray that it holds, so
// this needs no second buffer and is safe whatever rounds come between.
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
        bytes_(segment.stage_bytes() / std::max(segment.size() - 1, 1) / kApart * kApart) {}

  // Of each.
  size_t bytes() const { return bytes_; }

  // The one that `holder` fills for `reader`, another rank. At first it is in the holder's memory.
  std::byte* of(int holder, int reader) const {
    const int home = swapped_ ? reader : holder;
    const int other = swapped_ ? holder : reader;
    return first_ + (home * stride_) + ((other > home ? other - 1 : other) * bytes_);
  }

  // All ranks call this after the same meeting, each once it has done its reading.
  void swap() { swapped_ = !swapped_; }

  // Only a hint: the rank that has just sent us much, and got nothing back.
  std::optional<int> last_sender;

 private:
  std::byte* first_;
  size_t stride_;
  size_t bytes_;
  bool swapped_ = false;
};

}  // namespace unisono::internal
