// PyTorch's ReduceOp as an Op, and the work that Unisono has no Op for.
#pragma once

#include "staging.hpp"

namespace unisono::pytorch {

// A reduction of tensors of one type. PREMUL_SUM is a sum of inputs from Staging::scaled(). AVG on
// integers is as in NCCL: a sum that wraps, and then a division that rounds towards zero.
class ReduceRecipe {
 public:
  ReduceRecipe(const c10d::ReduceOp& op, const at::Tensor& tensor)
      : divides_(op.op_ == c10d::ReduceOp::AVG &&
                 at::isIntegralType(tensor.scalar_type(), /*includeBool=*/false)) {
    TORCH_CHECK(dtype_for(tensor.scalar_type()), "tensors of ", tensor.scalar_type(),
                " can be moved, but not reduced");
    static constexpr std::array kOps{Op::sum,     Op::avg,    Op::prod,    Op::min, Op::max,
                                     Op::bit_and, Op::bit_or, Op::bit_xor, Op::sum};
    TORCH_CHECK(op.op_ < kOps.size(), "there is no such ReduceOp");
    op_ = divides_ ? Op::sum : kOps[op.op_];
  }

  // `reduce(op, executor)` makes the blocking call that writes `out`.
  template <class Reduce>
  void run(const Buffer& out, int ranks, Executor executor, const Reduce& reduce) const {
    if (!divides_) return void(reduce(op_, executor));
    // The label makes it a mismatch if another rank asks for SUM.
    reduce(op_, executor.with_label("AVG"));
    divide<int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t, int64_t, uint64_t>(out, ranks);
  }

 private:
  template <class T, class... Others>
  static void divide(const Buffer& sums, int ranks) {
    using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
    if (sums.dtype() == dtype_of<T>) {
      for (T& sum : std::span(static_cast<T*>(sums.data()), sums.count()))
        sum = static_cast<T>(sum / static_cast<Wide>(ranks));
    } else if constexpr (sizeof...(Others) != 0) {
      divide<Others...>(sums, ranks);
    }
  }

  bool divides_;
  Op op_;
};

}  // namespace unisono::pytorch
