// The extension module and the PyTorch backend each compile a copy of this header.
#pragma once

#include <algorithm>
#include <cstdint>
#include <ranges>
#include <span>
#include <vector>

namespace unisono::python {

// One shape, for Executor::with_shape, that stands for those of a list of blocks. It is the shape
// of all that are not flat or, if those differ, every block's dimensions in a row.
class BlockShapes {
 public:
  void add(std::span<const int64_t> block) {
    if (std::ranges::count(block, 0) != 0) return;  // a 0 would make the whole row go with any
    row_.insert(row_.end(), block.begin(), block.end());
    auto lengths = block | std::views::filter([](int64_t length) { return length != 1; });
    if (std::ranges::distance(lengths) < 2) return;
    if (first_.empty()) first_.assign(lengths.begin(), lengths.end());
    are_alike_ &= std::ranges::equal(lengths, first_);
  }

  std::span<const int64_t> joined() const { return are_alike_ ? first_ : row_; }

 private:
  std::vector<int64_t> row_;
  std::vector<int64_t> first_;
  bool are_alike_ = true;
};

}  // namespace unisono::python
