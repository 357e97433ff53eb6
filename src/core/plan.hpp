// A call that has been checked once, and is run again on other buffers of the same shape.
#pragma once

#include "core/call.hpp"

namespace unisono::internal {

struct Pass;

// All that the checks of a call without lists depend on, except the buffers' addresses.
struct CallShape {
  CallShape() = default;
  CallShape(Collective collective, const ConstBuffer& in, const Buffer& out, Op reduction, int rank)
      : in_count(in.count()),
        out_count(out.count()),
        in_dtype(in.dtype()),
        out_dtype(out.dtype()),
        op(reduction),
        root(rank),
        kind((2 * static_cast<size_t>(collective)) + (in.data() == out.data() ? 1 : 0)) {}

  [[gnu::always_inline]] bool operator==(const CallShape&) const = default;

  // The top bits are the best.
  uint64_t hash() const {
    return (in_count + (kind << 32) +
            (static_cast<uint64_t>(root + static_cast<int64_t>(op)) << 40) +
            (static_cast<uint64_t>(in_dtype) << 56)) *
           0x9e3779b97f4a7c15ULL;
  }

  size_t in_count = 0;
  size_t out_count = 0;
  DType in_dtype = {};
  DType out_dtype = {};
  Op op = {};
  int root = 0;
  size_t kind = SIZE_MAX;  // the collective, and whether it is in place
};

// Its size is a power of two, so that a table finds it by a shift.
struct alignas(512) Plan {
  // Takes a call that has passed the Checker.
  void adopt(const CallShape& its_shape, const Call& checked, const void* in, const void* out) {
    shape = its_shape;
    call = checked;
    in_bytes = call.in.whole.bytes();
    out_bytes = call.out.whole.bytes();
    gap = gap_between(in, out);
    overlaps = !are_apart(gap);
  }

  // Whether these buffers, of the plan's shape, would pass the Checker in the same way.
  [[gnu::always_inline]] bool suits(const void* in, const void* out) const {
    if ((in == nullptr && in_bytes != 0) || (out == nullptr && out_bytes != 0)) return false;
    return overlaps ? gap_between(in, out) == gap : are_apart(gap_between(in, out));
  }

  const Call& with_buffers(const void* in, void* out) {
    call.in.whole = {in, call.in.whole.count(), call.in.whole.dtype()};
    call.out.whole = {out, call.out.whole.count(), call.out.whole.dtype()};
    return call;
  }

  static uintptr_t gap_between(const void* in, const void* out) {
    return reinterpret_cast<uintptr_t>(out) - reinterpret_cast<uintptr_t>(in);
  }
  bool are_apart(uintptr_t distance) const {
    return distance >= in_bytes && -distance >= out_bytes;
  }

  CallShape shape;
  size_t in_bytes = 0;
  size_t out_bytes = 0;
  uintptr_t gap = 0;
  bool overlaps = false;
  Call call{Collective::barrier};

  // Set by Backend::prepare(), with whichever of the other fields `run` needs.
  void (*run)(Plan& plan, const void* in, void* out) = nullptr;
  void* runner = nullptr;
  size_t block_bytes = 0;
  size_t slot_bytes = 0;
  uint64_t signature = 0;
  void (*kernel)(const Pass&) = nullptr;
  size_t divisor = 1;
};

}  // namespace unisono::internal
