// Finds out whether strided arrays share memory. The library checks contiguous buffers itself, but
// it sees only the packed copy of a strided one. The extension module and the PyTorch backend each
// compile a copy of this header.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <numeric>
#include <ranges>
#include <span>
#include <vector>

namespace unisono::python {

struct Axis {
  size_t length;
  ptrdiff_t stride;  // in bytes
};

// The memory of an array. No axis may have a length of 0.
class Footprint {
 public:
  Footprint(const void* origin, size_t element_bytes, std::vector<Axis> axes)
      : begin_(reinterpret_cast<uintptr_t>(origin)), axes_(std::move(axes)), run_(element_bytes) {
    std::erase_if(axes_, [](const Axis& axis) { return axis.length == 1; });
    for (Axis& axis : axes_) {
      if (axis.stride < 0) begin_ += (axis.length - 1) * axis.stride;
      axis.stride = std::abs(axis.stride);
    }
    std::ranges::sort(axes_, std::greater(), &Axis::stride);
    for (; !axes_.empty() && axes_.back().stride == static_cast<ptrdiff_t>(run_); axes_.pop_back())
      run_ *= axes_.back().length;
    span_ = run_;
    for (const Axis& axis : std::views::reverse(axes_)) {
      is_nested_ &= static_cast<size_t>(axis.stride) >= span_;
      span_ += (axis.length - 1) * axis.stride;
    }
  }

  uintptr_t begin() const { return begin_; }
  uintptr_t end() const { return begin_ + span_; }

  // Whether any two elements of `arrays` share a byte, within one array or between two.
  static bool any_overlap(std::vector<Footprint> arrays) {
    std::ranges::sort(arrays, {}, &Footprint::begin);
    for (auto first = arrays.begin(), last = first; first != arrays.end(); first = last) {
      uintptr_t end = first->end();
      for (++last; last != arrays.end() && last->begin() < end; ++last)
        end = std::max(end, last->end());
      if ((last - first > 1 || !first->is_nested_) && marks_collide({first, last}, end))
        return true;
    }
    return false;
  }

 private:
  // Arrays may interleave without overlapping, as the columns of a matrix do. So this marks the
  // memory of each in a bitmap.
  static bool marks_collide(std::span<const Footprint> arrays, uintptr_t end) {
    const uintptr_t base = arrays[0].begin_;
    size_t unit = 0;
    for (const Footprint& array : arrays) {
      unit = std::gcd(std::gcd(unit, array.run_), array.begin_ - base);
      for (const Axis& axis : array.axes_) unit = std::gcd(unit, static_cast<size_t>(axis.stride));
    }
    std::vector<bool> marks((end - base) / unit);
    return !std::ranges::all_of(arrays, [&](const Footprint& array) {
      return array.mark(marks, unit, 0, array.begin_ - base);
    });
  }

  // Returns false on meeting an earlier mark.
  bool mark(std::vector<bool>& marks, size_t unit, size_t axis, size_t offset) const {
    const bool is_run = axis == axes_.size();
    for (size_t index = 0; index < (is_run ? run_ / unit : axes_[axis].length); ++index) {
      if (is_run ? marks[(offset / unit) + index]
                 : !mark(marks, unit, axis + 1, offset + (index * axes_[axis].stride)))
        return false;
      if (is_run) marks[(offset / unit) + index] = true;
    }
    return true;
  }

  uintptr_t begin_;
  std::vector<Axis> axes_;  // by falling stride, without those that are merged into `run_`
  size_t run_;              // contiguous bytes
  size_t span_;
  bool is_nested_ = true;  // each axis steps over all of the smaller ones, so none can overlap
};

}  // namespace unisono::python
