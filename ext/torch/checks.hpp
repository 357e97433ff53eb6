// Refuses tensors whose memory cannot be used as their sizes and strides describe it.
#pragma once

#include <ATen/ATen.h>

#include "../overlap.hpp"

namespace unisono::pytorch {

inline void check_readable(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.defined(), "a tensor is undefined");
  TORCH_CHECK(tensor.is_cpu(), "a tensor is on ", tensor.device(),
              ". For GPU tensors too, use the backend 'cpu:unisono,cuda:nccl'");
  TORCH_CHECK(tensor.layout() == at::kStrided && !tensor.is_nested(),
              "a tensor is sparse, nested or not strided. Only all_reduce takes sparse tensors");
  if (tensor.numel() == 0) return;
  TORCH_CHECK(tensor.has_storage() && tensor.storage().data() != nullptr,
              "a tensor has no memory. Its storage may have been freed");
  int64_t last = tensor.storage_offset();
  for (int64_t axis = 0; axis < tensor.dim(); ++axis)
    last += (tensor.size(axis) - 1) * tensor.stride(axis);
  TORCH_CHECK((last + 1) * tensor.itemsize() <= tensor.storage().nbytes(),
              "a tensor reaches past the end of its storage of ", tensor.storage().nbytes(),
              " bytes");
}

// Whether two elements share memory.
inline bool any_overlap(at::TensorList outputs) {
  std::vector<python::Footprint> footprints;
  for (const at::Tensor& tensor : outputs) {
    if (tensor.numel() == 0) continue;
    std::vector<python::Axis> axes(tensor.dim());
    for (int64_t axis = 0; axis < tensor.dim(); ++axis)
      axes[axis] = {static_cast<size_t>(tensor.size(axis)),
                    tensor.stride(axis) * tensor.element_size()};
    // Not const_data_ptr(): tensors that share memory until the first write must be parted first.
    footprints.emplace_back(tensor.data_ptr(), tensor.itemsize(), std::move(axes));
  }
  return python::Footprint::any_overlap(std::move(footprints));
}

inline void check_writable(const at::Tensor& output) {
  TORCH_CHECK(output.is_contiguous() || !any_overlap(output),
              "an output has several elements in one place. Clone it");
}

}  // namespace unisono::pytorch
