// Dividing a range of bytes among the ranks.
#pragma once

#include <algorithm>
#include <cstddef>

#include "core/call.hpp"
#include "shm/layout.hpp"

namespace unisono::internal {

// A range of bytes, cut into one slice for each rank in whole units. The last ranks may get a
// shorter slice, or an empty one.
class Slicing {
 public:
  Slicing(size_t begin, size_t bytes, int ranks, size_t unit = kCacheLine)
      : begin_(begin), bytes_(bytes), step_((bytes + (ranks * unit) - 1) / (ranks * unit) * unit) {}

  size_t offset(int rank) const { return begin_ + start(rank); }
  size_t length(int rank) const { return start(rank + 1) - start(rank); }

  template <class Byte>
  std::span<Byte> of(std::span<Byte> block, int rank) const {
    return window(block, offset(rank), length(rank));
  }

 private:
  size_t start(int rank) const { return std::min(rank * step_, bytes_); }

  size_t begin_;
  size_t bytes_;
  size_t step_;
};

}  // namespace unisono::internal
