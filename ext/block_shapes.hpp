// The extension module and the PyTorch backend each compile a copy of this header.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <vector>

namespace unisono::python {

// One shape, for Executor::with_shape, that stands for those of a list of blocks: all of their
// dimensions in a row. If each block is flat, it goes with any.
class BlockShapes {
 public:
  void add(std::span<const int64_t> block) {
    if (std::ranges::count(block, 0) != 0) return;  // a 0 would make the whole row go with any
    dimensions_.insert(dimensions_.end(), block.begin(), block.end());
    is_flat_ &= std::ssize(block) - std::ranges::count(block, 1) < 2;
  }

  std::span<const int64_t> joined() const {
    return is_flat_ ? std::span<const int64_t>() : dimensions_;
  }

 private:
  std::vector<int64_t> dimensions_;
  bool is_flat_ = true;
};

}  // namespace unisono::python
