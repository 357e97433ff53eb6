// PyTorch's ReduceOp as an Op, and the work that Unisono has no Op for.
#pragma once

#include <torch/csrc/distributed/c10d/Types.hpp>

#include "../block_shapes.hpp"
#include "session.hpp"

namespace unisono::pytorch {

// One reduction. PREMUL_SUM is a sum of scaled inputs. AVG of integers is exact, and rounds towards
// zero: the sum is taken in int64, with two of those for each element of 64 bits.
class Reduce {
 public:
  // The ranks compare the shapes of `inputs`. `output` is undefined on a rank that gets no result.
  Reduce(const Call& call, c10d::ReduceOp reduction, at::TensorList inputs, at::Tensor output)
      : call_(call),
        reduction_(std::move(reduction)),
        output_(std::move(output)),
        executor_(call.executor) {
    static constexpr std::array kOps{Op::sum,     Op::avg,    Op::prod,    Op::min, Op::max,
                                     Op::bit_and, Op::bit_or, Op::bit_xor, Op::sum};
    TORCH_CHECK(reduction_.op_ < kOps.size(), "there is no such ReduceOp");
    TORCH_CHECK(!inputs.empty(), "the list of inputs is empty");
    // The blocks of several lists have been compared one by one: see lists.hpp.
    if (inputs.size() > 1 && call.outputs.size() == 1) {
      for (const at::Tensor& block : inputs) shapes_.add(block.sizes());
    }
    executor_ = inputs.size() > 1 ? executor_.with_shape(shapes_.joined())
                                  : executor_.with_shape(inputs[0].sizes());
    type_ = (output_.defined() ? output_ : inputs[0]).scalar_type();
    TORCH_CHECK(dtype_for(type_), "tensors of ", type_, " can be moved, but not reduced");
    op_ = kOps[reduction_.op_];
    if (op_ == Op::avg && at::isIntegralType(type_, /*includeBool=*/false)) {
      op_ = Op::sum;
      label_ = c10::str("AVG of ", type_);
      executor_ = executor_.with_label(label_);
      if (output_.defined()) sums_ = at::empty({output_.numel() * parts()}, at::kLong);
    }
    if (output_.defined()) out_ = call.staging.out(output_);
  }

  const Buffer& out() const { return out_; }

  // As Staging::in.
  ConstBuffer in(const at::Tensor& tensor, const void* in_place = nullptr) const {
    if (!label_.empty()) return call_.staging.in(widened(tensor));
    return call_.staging.in(reduction_.op_ == c10d::ReduceOp::PREMUL_SUM ? scaled(tensor) : tensor,
                            in_place);
  }

  // Whether the input of an in-place call is other memory than its output.
  bool changes_input() const {
    return !label_.empty() || reduction_.op_ == c10d::ReduceOp::PREMUL_SUM;
  }

  // `collective(out, op, executor)` makes the blocking call.
  template <class Collective>
  void run(const Collective& collective) const {
    if (!sums_.defined()) return void(collective(out_, op_, executor_));
    collective(Buffer(sums_.data_ptr<int64_t>(), sums_.numel()), op_, executor_);
    divide<int8_t, uint8_t, int16_t, uint16_t, int32_t, uint32_t, int64_t, uint64_t>();
  }

 private:
  int64_t parts() const { return at::elementSize(type_) == 8 ? 2 : 1; }

  at::Tensor scaled(const at::Tensor& tensor) const {
    const auto* by =
        dynamic_cast<const c10d::NCCLPreMulSumSupplement*>(reduction_.supplement_.get());
    TORCH_CHECK(by != nullptr, "PREMUL_SUM has no factor");
    TORCH_CHECK(tensor.is_floating_point(), "PREMUL_SUM needs floating-point tensors");
    return by->tensor_factor.defined()
               ? (tensor * by->tensor_factor.reshape({})).to(tensor.scalar_type())
               : tensor * by->double_factor;
  }

  at::Tensor widened(const at::Tensor& tensor) const {
    TORCH_CHECK(tensor.scalar_type() == type_, "all tensors must have the same type");
    if (parts() == 1) return tensor.to(at::kLong);
    const at::Tensor bits = tensor.resolve_neg().view(at::kLong);
    const at::Tensor high = bits.__rshift__(32);
    return at::stack({bits.bitwise_and(kLow), type_ == at::kLong ? high : high.bitwise_and(kLow)},
                     -1);
  }

  template <class T, class... Others>
  void divide() const {
    using Wide = std::conditional_t<sizeof(T) == 8, __int128_t, int64_t>;
    if (out_.dtype() == dtype_of<T>) {
      const int64_t* part = sums_.data_ptr<int64_t>();
      const int ranks = call_.comm.size();
      for (T& mean : std::span(static_cast<T*>(out_.data()), out_.count())) {
        Wide sum = *part++;
        if constexpr (sizeof(T) == 8) sum += Wide{*part++} * (kLow + 1);
        mean = static_cast<T>(sum / ranks);
      }
    } else if constexpr (sizeof...(Others) != 0) {
      divide<Others...>();
    }
  }

  static constexpr int64_t kLow = 0xffff'ffff;

  const Call& call_;
  c10d::ReduceOp reduction_;
  at::Tensor output_;
  python::BlockShapes shapes_;
  Executor executor_;
  at::ScalarType type_;
  Op op_;
  std::string label_;  // only for AVG of integers, which would otherwise pass for a SUM of int64
  at::Tensor sums_;
  Buffer out_;
};

}  // namespace unisono::pytorch
