// Tensors as Buffers. A dense, contiguous tensor is used where it lies, and any other is copied.
#pragma once

#include <ATen/ATen.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include <unisono/unisono.hpp>

#include "checks.hpp"

namespace unisono::pytorch {

inline std::optional<DType> dtype_for(at::ScalarType type) {
  static constexpr std::array<std::pair<at::ScalarType, DType>, 17> kTypes{{
      {at::kFloat, DType::f32},
      {at::kBFloat16, DType::bf16},
      {at::kHalf, DType::f16},
      {at::kDouble, DType::f64},
      {at::kBool, DType::boolean},
      {at::kChar, DType::i8},
      {at::kByte, DType::u8},
      {at::kShort, DType::i16},
      {at::kUInt16, DType::u16},
      {at::kInt, DType::i32},
      {at::kUInt32, DType::u32},
      {at::kLong, DType::i64},
      {at::kUInt64, DType::u64},
      {at::kFloat8_e4m3fn, DType::f8e4m3fn},
      {at::kFloat8_e5m2, DType::f8e5m2},
      {at::kComplexFloat, DType::c64},
      {at::kComplexDouble, DType::c128},
  }};
  for (const auto& [theirs, ours] : kTypes) {
    if (theirs == type) return ours;
  }
  return std::nullopt;
}

// Staging's own operators must not depend on the modes that the caller is in.
struct PlainOperators {
  c10::AutoGradMode no_grad{false};
  c10::impl::ExcludeDispatchKeyGuard no_autocast{c10::autocast_dispatch_keyset};
};

inline const at::Tensor& only(const std::vector<at::Tensor>& tensors) {
  TORCH_CHECK(tensors.size() == 1, "it takes one tensor from each rank, not ", tensors.size());
  return tensors[0];
}

// Keeps the tensors of one Work alive. For each call, use out() before in(), which checks for
// overlap with the outputs.
class Staging {
 public:
  // Call this before each of a collective's calls. It checks the Work's tensors, until they have
  // passed once. If `takes_aliases`, outputs that share memory are staged, and the last one wins.
  void start_call(const std::vector<at::Tensor>& inputs, const std::vector<at::Tensor>& outputs,
                  bool takes_aliases) {
    outputs_.clear();
    if (is_checked_) return;
    for (const at::Tensor& tensor : inputs) check_readable(tensor);
    for (const at::Tensor& tensor : outputs) check_readable(tensor);
    are_aliased_ = outputs.size() > 1 && any_overlap(outputs);
    if (are_aliased_) {
      TORCH_CHECK(takes_aliases,
                  "the outputs share memory, as in [tensor] * size. Give each its own");
      std::ranges::for_each(outputs, check_writable);  // before any call has changed one
    }
    is_checked_ = true;
  }

  Buffer out(const at::Tensor& tensor) {
    const at::Tensor& dense = hold(are_aliased_ ? tensor.clone() : tensor);
    if (!dense.is_same(tensor)) copy_back(tensor, dense);
    return outputs_.emplace_back(view(dense));
  }

  // The input is copied if an output overlaps it, unless the input starts at `in_place`.
  ConstBuffer in(const at::Tensor& tensor, const void* in_place = nullptr) {
    const Buffer buffer = view(hold(tensor));
    const auto overlaps = [&](const Buffer& out) {
      return begin(buffer) < begin(out) + out.bytes() &&
             begin(out) < begin(buffer) + buffer.bytes();
    };
    if (buffer.data() == in_place || std::ranges::none_of(outputs_, overlaps)) return buffer;
    return view(hold(held_.back().clone()));
  }

  std::vector<Buffer> out(const std::vector<at::Tensor>& tensors) {
    std::vector<Buffer> buffers;
    buffers.reserve(tensors.size());
    for (const at::Tensor& tensor : tensors) buffers.push_back(out(tensor));
    return buffers;
  }

  std::vector<ConstBuffer> in(const std::vector<at::Tensor>& tensors) {
    std::vector<ConstBuffer> buffers;
    buffers.reserve(tensors.size());
    for (const at::Tensor& tensor : tensors) buffers.push_back(in(tensor));
    return buffers;
  }

  // Concatenates all outputs, of one type, into a new tensor, from which finish() copies them back.
  at::Tensor joined_out(const std::vector<at::Tensor>& tensors) {
    are_aliased_ = false;  // the new tensor is the only output from now on
    std::vector<at::Tensor> rows;
    rows.reserve(tensors.size());
    for (const at::Tensor& tensor : tensors) rows.push_back(tensor.reshape(-1));
    at::Tensor whole = at::cat(rows);
    int64_t start = 0;
    for (const at::Tensor& tensor : tensors) {
      copy_back(tensor, whole.narrow(0, start, tensor.numel()).view(tensor.sizes()));
      start += tensor.numel();
    }
    return whole;
  }

  void copy_back(const at::Tensor& to, const at::Tensor& from) {
    check_writable(to);
    copies_.emplace_back(to, from);
  }

  // Call this once the calls have ended. On success, it copies staged outputs back.
  void finish(bool succeeded) {
    if (succeeded && !copies_.empty()) {
      // Like a collective's own writes, these copies are hidden from autograd, whichever thread
      // makes them.
      const at::AutoDispatchBelowADInplaceOrView unseen;
      for (const auto& [to, from] : copies_) to.copy_(from);
    }
    copies_.clear();
    held_.clear();
  }

  size_t& received_count() { return received_count_; }
  bool writes_back() const { return !copies_.empty(); }

 private:
  const at::Tensor& hold(const at::Tensor& tensor) {
    const bool is_plain = tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
    return held_.emplace_back(is_plain ? tensor : tensor.resolve_conj().resolve_neg().contiguous());
  }

  static Buffer view(const at::Tensor& dense) {
    const std::optional<DType> dtype = dtype_for(dense.scalar_type());
    return dtype ? Buffer(dense.data_ptr(), dense.numel(), *dtype)
                 : Buffer(dense.data_ptr(), dense.nbytes(),
                          opaque_dtype(c10::toString(dense.scalar_type())));
  }

  static uintptr_t begin(const Buffer& buffer) {
    return reinterpret_cast<uintptr_t>(buffer.data());
  }

  std::vector<at::Tensor> held_;
  std::vector<Buffer> outputs_;
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;
  size_t received_count_ = 0;
  bool is_checked_ = false;
  bool are_aliased_ = false;
};

}  // namespace unisono::pytorch
